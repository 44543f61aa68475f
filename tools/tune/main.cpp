// stoker-tune, which `stoker tune` runs.

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "base/error.h"
#include "base/install.h"
#include "base/json.h"
#include "base/log.h"
#include "config/config.h"
#include "kernels/cuda/support/sm_share.h"
#include "supervisor/async/loop.h"
#include "supervisor/process/run_program.h"
#include "supervisor/records/state_folder.h"
#include "supervisor/runtimes/builtin/step_tokens.h"
#include "tools/gpu_command/command.h"
#include "tools/tune/gpu_measurer.h"
#include "tools/tune/report.h"
#include "worker/backends/cuda/cuda_backend.h"
#include "worker/backends/cuda/cuda_device.h"
#include "worker/model/weights.h"

namespace stoker::tune {
namespace {

constexpr std::string_view kGpuPrefix = "cuda:";

struct Options {
  WorkerConfig worker{.device = "cuda:0"};
  SearchSettings search{.budget = std::chrono::minutes(1)};
  std::string output;
  std::string state_dir;
  bool json = false;
};

// With its folder made. Throws a bad-input Error if it could not be written, or if that would destroy something else.
fs::path output_file(const Options& options) {
  fs::path file = expand_path(options.output, fs::current_path());
  if (options.output.empty()) {
    const StateFolder state = StateFolder::choose(options.state_dir);
    file = state.tuning(options.worker.name);
    for (const fs::path& folder : {state.root(), file.parent_path()}) {
      if (!fs::exists(folder)) make_private_folder(folder);
    }
  }
  if (::access(file.parent_path().c_str(), W_OK | X_OK) != 0) {
    fail_input("cannot write {}: {}", file.string(), errno_text(errno));
  }
  if (fs::exists(file) &&
      !(fs::is_regular_file(file) && (fs::is_empty(file) || cuda::is_tuning_file(read_file(file))))) {
    fail_input("{} exists and is not a tuning file; remove it, or name another with -o", file.string());
  }
  return file;
}

fs::path model_folder(const std::string& model) {
  EventLoop loop;
  const ProgramResult result =
      loop.run(run_program({own_program("stoker-model"), model, fs::current_path()}, kNever, {.inherit_errors = true}));
  if (result.output.empty()) fail("cannot find {}: stoker-model {}", model, result.status.describe());
  const Json answer = parse_json(result.output, "the answer of stoker-model");
  if (!answer.contains("error")) return answer.at("folder").get<std::string>();
  throw Error(answer["error"], answer.value("bad_input", false) ? Error::Kind::kBadInput : Error::Kind::kFailed);
}

// Searches each lane that the worker would have, for an equal part of the budget.
std::vector<Findings> search_lanes(const Options& options, const Architecture& architecture, const std::byte* weights,
                                   const cuda::Tuning& saved) {
  const EngineConfig& engine = options.worker.engine;
  const BackendLimits limits{engine.max_sequences, step_tokens(engine, /*on_gpu=*/true)};
  SearchSettings settings = options.search;
  const auto search_lane = [&](const cuda::SmShare* share, const BackendLimits& lane_limits) {
    const cuda::SmShare::Scope scope(share);
    GpuMeasurer measurer(architecture, weights, lane_limits);
    if (!measurer.has_energy_meter()) {
      if (settings.objective == Objective::kEnergy) fail("cannot tune for energy: {}", measurer.why_no_energy_meter());
      log_warning("there will be no trade-off front: {}", measurer.why_no_energy_meter());
    }
    return search(measurer.jobs(saved), measurer, settings);
  };
  if (engine.decode_sms == 0) return {search_lane(nullptr, limits)};

  settings.budget /= 2;
  const auto [decode, prefill] = cuda::SmShare::split(engine.decode_sms);
  std::vector lanes{search_lane(decode.get(), decode_lane_limits(limits))};
  if (lanes.front().failure.empty()) lanes.push_back(search_lane(prefill.get(), limits));
  return lanes;
}

void run(Options options) {
  WorkerConfig& worker = options.worker;
  if (worker.name.empty()) worker.name = worker_name_for(worker.engine.model);
  complete_worker(worker, {}, fs::current_path());
  if (!worker.device.starts_with(kGpuPrefix)) fail_input("--device is {}, but only cuda:N is tuned", worker.device);
  if (options.search.budget <= Duration::zero()) fail_input("--budget must be more than 0");
  const fs::path file = output_file(options);
  require_gpu("tune kernels");

  const Model model = read_model(model_folder(worker.engine.model), worker.engine.fp8);
  const std::unique_ptr<Device> device = cuda::open_gpu(std::stoi(worker.device.substr(kGpuPrefix.size())));
  cuda::check_architecture(model.architecture);
  const uint64_t weights_bytes = WeightLayout(model.architecture).total_bytes;
  std::byte* weights = device->allocate(weights_bytes);
  device->upload(weights, weights_bytes, open_weights(model));

  const cuda::TuningKey key = cuda::current_tuning_key();
  const cuda::Tuning saved = cuda::usable_tuning(fs::exists(file) ? read_file(file) : "", key);
  log_info("searching for {} on the {}", format_duration(options.search.budget), key.gpu);
  const Report report{file, options.search.objective, search_lanes(options, model.architecture, weights, saved)};
  write_file_atomically(file, cuda::format_tuning(improved(saved, report)), 0644);
  std::fputs((options.json ? as_json(report, key) : as_text(report)).c_str(), stdout);
  if (const std::string& failure = report.lanes.back().failure; !failure.empty()) {
    fail("the search ended early, and the file has what it had found: {}; another --seed may avoid that", failure);
  }
}

template <typename Value, typename Parse>
CLI::Option* add_parsed(CLI::App& app, const std::string& flag, Value& value, Parse parse, const std::string& help) {
  const auto set = [flag, &value, parse](const std::string& text) {
    try {
      value = parse(text);
    } catch (const Error& error) {
      fail_input("{}: {}", flag, error.what());
    }
  };
  return app.add_option_function<std::string>(flag, set, help);
}

Objective parse_objective(std::string_view text) {
  const auto* name = std::ranges::find(kObjectiveNames, text);
  if (name == kObjectiveNames.end()) fail_input("\"{}\" is not latency, throughput or energy", text);
  return static_cast<Objective>(name - kObjectiveNames.begin());
}

void add_flags(CLI::App& app, Options& options) {
  EngineConfig& engine = options.worker.engine;
  app.add_option("MODEL", engine.model, "A hub name or a folder")->required();
  add_parsed(app, "--budget", options.search.budget, parse_duration, "How long to search; 1m by default");
  add_parsed(app, "--objective", options.search.objective, parse_objective,
             "latency (the default), throughput or energy");
  app.add_option("--seed", options.search.seed, "Of the search");
  CLI::Option* output = app.add_option("-o,--output", options.output, "The file; by default the worker's own");
  app.add_option("--name", options.worker.name, "That worker; by default it is named after the model")
      ->excludes(output);
  add_parsed(app, "--device", options.worker.device, parse_device, "cuda:N; cuda:0 by default");
  add_parsed(app, "--quantize", engine.fp8, means_fp8, "As the worker has it");
  app.add_option("--decode-sms", engine.decode_sms, "Likewise");
  app.add_option("--max-sequences", engine.max_sequences, "Likewise")->check(CLI::Range(1, 4096).description(""));
  app.add_option("--max-step-tokens", engine.max_step_tokens, "Likewise")
      ->check(CLI::Range(0, 1 << 24).description(""));
  app.add_flag("--json", options.json, "Report as JSON");
  app.add_option("--state-dir", options.state_dir, "Where the supervisor keeps its state");
  app.add_option("--snapshot-dir")->group("");  // `stoker` passes it to every command
}

}  // namespace
}  // namespace stoker::tune

int main(int argc, char** argv) {
  stoker::set_log_style(stoker::LogStyle::kBare);
  stoker::tune::Options options;
  CLI::App app("Search for the best GPU kernels for a model's shapes, and write a tuning file", "stoker tune");
  stoker::tune::add_flags(app, options);
  return stoker::run_command(app, argc, argv, [&] { stoker::tune::run(options); });
}
