#include "cli/check.h"

#include <unistd.h>

#include <algorithm>

#include "base/install.h"
#include "base/json.h"
#include "base/text.h"
#include "cli/snapshot/criu_check.h"
#include "cli/status_view.h"
#include "supervisor/async/loop.h"
#include "supervisor/instance/devices.h"
#include "supervisor/policy/routes.h"
#include "supervisor/process/run_program.h"
#include "supervisor/runtimes/command/program_files.h"
#include "supervisor/snapshot/store.h"

namespace stoker::cli {
namespace {

using namespace std::chrono_literals;

// What stoker-model says of the model. Null if it is yet to be downloaded.
Json describe_model(EventLoop& loop, const EngineConfig& engine, const fs::path& base) {
  constexpr const char* kOffline = "HF_HUB_OFFLINE";
  const ProgramResult result =
      loop.run(run_program({own_program("stoker-model"), engine.model, base}, after(1min), {.env = {{kOffline, "1"}}}));
  if (result.output.empty()) fail("cannot find {}: stoker-model {}", engine.model, result.status.describe());
  Json model = parse_json(result.output, "the answer of stoker-model");
  if (model.contains("error")) {
    const std::string error = model["error"];
    if (error.find(kOffline) != std::string::npos) return {};
    fail_input("{}", error);
  }
  if (const int most = model.at("max_context"); engine.max_context > most) {
    fail_input("max_context is {}, but {} allows at most {}", engine.max_context, engine.model, most);
  }
  return model;
}

fs::path usable_program(const CommandConfig& command) {
  if (!fs::is_directory(command.cwd)) fail_input("cwd is {}, which is not a folder", command.cwd.string());
  fs::path program = find_program(command);
  if (program.empty()) fail_input("there is no program \"{}\" on the PATH", command.argv.front());
  if (::access(program.c_str(), X_OK) != 0) fail_errno("cannot run {}", program.string());
  if (!fs::is_regular_file(program)) fail_input("cannot run {}: it is not a file", program.string());
  program_files(command);  // for its Error
  return program;
}

// What one spare, or the snapshot, takes while it waits. An image is a measure of an instance's memory, that on the GPU
// included. Without one, a figure is null and the note says what is known.
Json cost_of(Route route, const WorkerConfig& worker, bool on_gpu, const Snapshot* latest) {
  const uint64_t gpu_bytes = latest != nullptr ? latest->manifest.info.gpu_bytes : 0;
  const auto from_image = [latest](uint64_t less) {
    return latest != nullptr && latest->bytes > less ? Json(latest->bytes - less) : Json();
  };
  Json cost{{"gpu_bytes", 0}, {"ram_bytes", 0}, {"disk_bytes", 0}};
  if (route == Route::kSnapshot) cost["disk_bytes"] = from_image(0);
  if (route == Route::kParked)
    cost["ram_bytes"] = gpu_bytes > 0 ? Json(std::max(gpu_bytes, latest->bytes)) : from_image(0);
  if (route == Route::kStandby) {
    cost["ram_bytes"] = from_image(gpu_bytes);
    if (on_gpu) cost["gpu_bytes"] = gpu_bytes > 0 ? Json(gpu_bytes) : Json();
  }
  if (std::any_of(cost.begin(), cost.end(), [](const Json& bytes) { return bytes.is_null(); })) {
    cost["note"] = worker.command ? "a copy of all that the program holds outside regions"
                                  : "one process, without the weights and the KV cache";
  }
  return cost;
}

class Checker {
 public:
  Checker(const Config& config, const StateFolder& state)
      : config_(config),
        why_no_snapshots_(why_no_snapshots_now(loop_)),
        snapshots_(SnapshotStore(state.snapshots()).list()) {}

  Json examine(const WorkerConfig& worker) {
    Json plan{{"name", worker.name}, {"device", worker.device}, {"replicas", worker.replicas}, {"problem", nullptr}};
    try {
      add_program(plan, worker);
      add_routes(plan, worker);
    } catch (const Error& error) {
      plan["problem"] = error.what();
    }
    return plan;
  }

 private:
  void add_program(Json& plan, const WorkerConfig& worker) {
    if (worker.command) {
      plan["command"] = worker.command->argv;
      plan["path"] = usable_program(*worker.command).string();
      return;
    }
    plan["model"] = worker.engine.model;
    const Json model = describe_model(loop_, worker.engine, config_.folder);
    plan["path"] = model.is_null() ? Json() : model.at("folder");
    plan["weights_bytes"] =
        model.is_null() ? Json() : model.at(worker.engine.fp8 ? "weights_bytes_fp8" : "weights_bytes");
    plan["kv_cache_bytes"] = worker.engine.kv_cache_bytes == 0 ? Json() : Json(worker.engine.kv_cache_bytes);
  }

  Devices devices_of(const WorkerConfig& worker) {
    const bool prefer_gpu = worker.command || fs::exists(own_program("stoker-cuda.so"));
    const auto claims_on = [this](const Place& place) { return claimed_.count(place.key()); };
    const Devices devices = loop_.run(choose_devices(driver_, config_, worker, prefer_gpu, claims_on));
    for (const Place& place : devices) claimed_.insert(place.key());
    return devices;
  }

  const Snapshot* latest_snapshot(const WorkerConfig& worker, bool on_gpu) const {
    const auto found = std::ranges::find_if(snapshots_, [&](const Snapshot& each) {
      const SnapshotInfo& info = each.manifest.info;
      return each.damage.empty() && info.worker == worker.name && info.gpu_uuid.empty() != on_gpu;
    });
    return found == snapshots_.end() ? nullptr : &*found;
  }

  std::string why_not(Route route, const WorkerConfig& worker, const std::optional<Gpu>& gpu,
                      const Snapshot* latest) const {
    const bool on_gpu = gpu.has_value();
    if (route == Route::kStandby && on_gpu && latest != nullptr) {
      uint64_t bytes = latest->manifest.info.gpu_bytes * (worker.replicas + 1);
      for (const RegionSize& region : worker.command ? latest->manifest.info.regions : std::vector<RegionSize>())
        bytes += region.bytes;
      bytes /= std::max<size_t>(latest->manifest.info.gpus.size(), 1);
      if (bytes > gpu->total_bytes) {
        return formatted("with the replicas it needs {}, and the GPU has {}", format_bytes(bytes),
                         format_bytes(gpu->total_bytes));
      }
    }
    if (route == Route::kSnapshot && !why_no_snapshots_.empty()) return why_no_snapshots_;
    if ((route == Route::kSnapshot || route == Route::kParked) && on_gpu) {
      if (!driver_.why_no_checkpoint().empty()) return driver_.why_no_checkpoint();
      if (std::string why = worker.command ? why_no_checkpoint_of_ranks(*worker.command) : ""; !why.empty()) return why;
    }
    const bool unwanted =
        (route == Route::kStandby && worker.standby == 0) || (route == Route::kParked && worker.parked == 0);
    return unwanted ? formatted("none is configured; set `{} = 1`", to_string(route)) : "";
  }

  void add_routes(Json& plan, const WorkerConfig& worker) {
    const Devices devices = devices_of(worker);
    const std::optional<Gpu>& gpu = devices.front().gpu;
    if (gpu || worker.device == "auto") plan["device"] = names_of(devices);
    const Snapshot* latest = latest_snapshot(worker, gpu.has_value());
    plan["costs_from"] = latest != nullptr ? Json(latest->id) : Json();
    for (const Route route : order_routes(worker.recovery, {})) {
      const std::string why = why_not(route, worker, gpu, latest);
      plan["routes"].push_back({{"route", to_string(route)},
                                {"available", why.empty()},
                                {"reason", why.empty() ? Json() : Json(why)},
                                {"cost", cost_of(route, worker, gpu.has_value(), latest)}});
    }
  }

  const Config& config_;
  EventLoop loop_;
  Driver driver_;
  std::multiset<std::string> claimed_;  // the devices of the workers so far
  std::string why_no_snapshots_;
  std::vector<Snapshot> snapshots_;  // newest first
};

}  // namespace

void check(const Target& target, const Config& config) {
  Checker checker(config, target.state);
  Json plans = Json::array();
  std::vector<std::string> problems;
  std::string text =
      formatted("{} would listen on http://{}\n", one_line(config.file.string()), to_string(config.listen));
  for (const WorkerConfig& worker : config.workers) {
    const Json& plan = plans.emplace_back(checker.examine(worker));
    text += "\n" + render_plan(plan);
    if (!plan["problem"].is_null()) problems.push_back(worker.name + ": " + plan["problem"].get<std::string>());
  }
  report(target, {{"file", config.file.string()}, {"listen", to_string(config.listen)}, {"workers", plans}}, text);
  if (!problems.empty()) fail_input("{}", join(problems, "; "));
}

}  // namespace stoker::cli
