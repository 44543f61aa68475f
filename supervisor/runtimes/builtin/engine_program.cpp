#include "supervisor/runtimes/builtin/engine_program.h"

#include <sys/stat.h>

#include <algorithm>

#include "base/install.h"
#include "base/parallel.h"
#include "supervisor/instance/serialization.h"
#include "supervisor/process/run_program.h"
#include "supervisor/runtimes/builtin/engine_instance.h"
#include "supervisor/runtimes/builtin/engine_move.h"
#include "supervisor/runtimes/builtin/step_tokens.h"

namespace stoker {
namespace {

// One that is starting, and one that is dying.
constexpr int kInstancesInTransit = 2;

// For making room: a context with its scratch space, and the tokens that a KV cache of no set size should have at
// least.
constexpr uint64_t kInstanceGpuBytes = 768 * kMiB;
constexpr int32_t kUsefulKvTokens = 8192;

bool built_with_cuda() { return fs::exists(own_program("stoker-cuda.so")); }

}  // namespace

Task<> EngineProgram::prepare() {
  Job choosing(choose_device(built_with_cuda()));  // waking the driver takes a tenth of a second
  co_await find_model();
  co_await choosing.join();
  if (!built_with_cuda() && context_.wanted_device() == "auto" && context_.host.driver.why_no_gpus().empty()) {
    log_warning("{}: this host has a GPU, but Stoker was built without the CUDA toolkit; using the CPU",
                context_.config.name);
  }
  memory_->setup = make_setup(context_.place());
  co_await read_tuning();
}

Task<> EngineProgram::read_tuning() {
  const fs::path& chosen = context_.config.engine.tuning;
  Task<TuningFile> reading =
      in_thread([chosen, own = context_.host.state.tuning(context_.config.name)]() -> TuningFile {
        const fs::path& path = chosen.empty() ? own : chosen;
        struct stat status{};
        if (::stat(path.c_str(), &status) == 0) return {read_file(path), WallClock::from_time_t(status.st_mtime)};
        if (!chosen.empty()) fail_input("cannot read the tuning file {}: {}", path.string(), errno_text(errno));
        return {};
      });
  tuning_file_ = co_await reading;
  memory_->setup.tuning = tuning_file_.text;
}

void EngineProgram::keep_tuning(EngineMemory& memory, std::string tuning) {
  if (tuning.empty() || tuning == memory.setup.tuning) return;
  memory.setup.tuning = std::move(tuning);
  if (!context_.config.engine.tuning.empty()) return;
  tuning_file_ = {memory.setup.tuning, WallClock::now()};
  saving_.spawn(in_thread([path = context_.host.state.tuning(context_.config.name), text = memory.setup.tuning] {
    write_file_atomically(path, text);
  }));
}

// A file that the config names is among files(), and the engine's own tuning may be a completed form of it.
TuningFile EngineProgram::tuning() const {
  return context_.gpu() && context_.config.engine.tuning.empty() ? tuning_file_ : TuningFile{};
}

std::vector<fs::path> EngineProgram::files() const {
  std::vector<fs::path> files = model_.files;
  if (!context_.config.engine.tuning.empty()) files.push_back(context_.config.engine.tuning);
  return files;
}

Task<> EngineProgram::find_model() {
  const std::vector<std::string> argv{own_program("stoker-model"), context_.config.engine.model,
                                      context_.host.config.folder};
  const RunOptions show_progress{.inherit_errors = true};
  const ProgramResult result = co_await run_program(argv, kNever, show_progress);
  if (result.output.empty()) fail("cannot find {}: stoker-model {}", argv[1], result.status.describe());
  const Json answer = parse_json(result.output, "the answer of stoker-model");
  if (answer.contains("error")) {
    throw Error(answer["error"], answer.value("bad_input", false) ? Error::Kind::kBadInput : Error::Kind::kFailed);
  }
  model_.folder = answer.at("folder");
  model_.files.clear();
  for (const Json& file : answer.at("files")) model_.files.emplace_back(file.get<std::string>());
  model_.weights_bytes = answer.value(context_.config.engine.fp8 ? "weights_bytes_fp8" : "weights_bytes", uint64_t{0});
  model_.page_bytes = answer.at(context_.config.engine.fp8_kv ? "page_bytes_fp8" : "page_bytes");
  model_.page_tokens = answer.at("page_tokens");
  model_.max_context = answer.at("max_context");
}

EngineSetup EngineProgram::make_setup(const Place& place) const {
  const WorkerConfig& worker = context_.config;
  const EngineConfig& engine = worker.engine;
  if (engine.max_context > model_.max_context) {
    fail_input("max_context is {}, but {} allows at most {}", engine.max_context, engine.model, model_.max_context);
  }
  const uint64_t least_pages = divide_up(std::max(engine.max_context, 1), model_.page_tokens) + 1;
  if (engine.kv_cache_bytes != 0 && engine.kv_cache_bytes < least_pages * model_.page_bytes) {
    fail_input("kv_cache is {}, but {} needs at least {}{}", format_bytes(engine.kv_cache_bytes), engine.model,
               format_bytes(least_pages * model_.page_bytes), engine.max_context == 0 ? "" : " for that max_context");
  }
  const auto sizes_itself = [&worker](const WorkerConfig& other) {
    return !other.command && other.engine.kv_cache_bytes == 0 && other.device == worker.device;
  };
  return {
      .folder = model_.folder,
      .max_context = engine.max_context == 0 ? model_.max_context : engine.max_context,
      .max_sequences = engine.max_sequences,
      .max_step_tokens = step_tokens(engine, place.gpu.has_value()),
      .threads = engine.threads == 0 ? usable_cores() : engine.threads,
      .kv_bytes = engine.kv_cache_bytes,
      .instances = worker.replicas + worker.standby + kInstancesInTransit,
      .kv_shares = std::max<int32_t>(1, std::ranges::count_if(context_.host.config.workers, sizes_itself)),
      .max_json_depth = context_.host.config.limits.max_json_depth,
      .fp8 = engine.fp8,
      .fp8_kv = engine.fp8_kv,
      .decode_sms = engine.decode_sms,
  };
}

Identity EngineProgram::identity() const {
  Identity identity = common_identity();
  const EngineSetup& setup = memory_->setup;
  identity["model"] = setup.folder;
  identity["max_context"] = std::to_string(setup.max_context);
  identity["max_sequences"] = std::to_string(setup.max_sequences);
  identity["max_step_tokens"] = std::to_string(setup.max_step_tokens);
  identity["max_json_depth"] = std::to_string(setup.max_json_depth);
  if (setup.fp8) identity["quantize"] = "fp8";
  if (setup.fp8_kv) identity["quantize_kv"] = "fp8";
  if (setup.decode_sms != 0) identity["decode_sms"] = std::to_string(setup.decode_sms);
  if (!context_.config.engine.tuning.empty()) identity["tuning"] = context_.config.engine.tuning;
  identity["engine"] = own_program("stoker-worker");
  if (!context_.gpu()) identity["threads"] = std::to_string(setup.threads);
  return identity;
}

std::shared_ptr<ProcessInstance> EngineProgram::make_instance(Instance::Role role) {
  return std::make_shared<EngineInstance>(role, *this, memory_);
}

// If there is no room to be had, it is the loader that says so, with the exact figures.
Task<> EngineProgram::load() {
  RegionStore& regions = memory_->placement->regions;
  const auto needless = [&] {
    return (regions.has_or_awaits(kWeightsRegion) && regions.has_or_awaits(kKvRegion)) || loading_.running();
  };
  Reservation reservation;
  if (!needless() && context_.host.config.workers.size() > 1) {
    const Footprint needed = footprint_on(0);
    const uint64_t missing = needed.regions - std::min(needed.regions, memory_->placement->resident_bytes());
    const DeviceBytes wanted{{missing + needed.replicas}};
    reservation = co_await make_room(wanted);
  }
  if (needless()) co_return;
  regions.expect();
  loading_ = Job(load_regions(std::move(reservation)));
}

// Runs beside the instances that start meanwhile, which wait for the regions only when they need them.
Task<> EngineProgram::load_regions(Reservation /*reservation*/) {
  const Instant began = Clock::now();
  const std::shared_ptr<EngineMemory> memory = memory_;
  try {
    co_await run_loader(memory);
  } catch (const Error& error) {
    memory->placement->regions.fail_waiters(error);
    co_return;
  }
  const auto& regions = memory->placement->regions.regions();
  log_info("{}: loaded {} of weights onto {} in {}, beside a KV cache of {} ({} tokens)", context_.config.name,
           format_bytes(regions.at(kWeightsRegion).bytes), context_.device(), format_duration(Clock::now() - began),
           format_bytes(regions.at(kKvRegion).bytes), int64_t{ledger_of(*memory)->capacity()} * model_.page_tokens);
}

Task<> EngineProgram::run_loader(std::shared_ptr<EngineMemory> memory) {
  Phases phases;
  try {
    const Claim loader =
        context_.instances.add(std::make_shared<EngineInstance>(Instance::Role::kLoader, *this, memory));
    co_await processes_of(*loader).start(phases);
  } catch (const Error&) {
    if (!memory->loaded()) throw;
  }
}

const std::shared_ptr<PageLedger>& EngineProgram::ledger_of(EngineMemory& memory) const {
  if (!memory.ledger) {
    const auto pages =
        static_cast<int32_t>(memory.placement->regions.regions().at(kKvRegion).bytes / model_.page_bytes);
    memory.ledger = std::make_shared<PageLedger>(kReservedPages, pages, model_.page_tokens);
  }
  return memory.ledger;
}

Program::Footprint EngineProgram::footprint(const Place& place, size_t /*device*/) const {
  if (model_.page_bytes == 0) return {};
  const uint64_t configured = context_.config.engine.kv_cache_bytes;
  const uint64_t pages = configured != 0
                             ? configured / model_.page_bytes
                             : divide_up(std::min(memory_->setup.max_context, kUsefulKvTokens), model_.page_tokens) + 1;
  const uint64_t each = place.gpu ? kInstanceGpuBytes : 0;
  return {.regions = model_.weights_bytes + (kReservedPages + pages) * model_.page_bytes,
          .instance = each,
          .replicas = each * (context_.config.replicas + context_.config.standby + 1)};
}

std::vector<Extent> EngineProgram::used_parts(const RegionHandle& region) const {
  if (region.name != kKvRegion) return Program::used_parts(region);
  std::vector<Extent> parts;
  for (const int32_t page : ledger_of(*memory_)->occupied())
    parts.push_back({page * model_.page_bytes, model_.page_bytes});
  return parts;
}

std::string EngineProgram::why_no_move(const Devices& targets) const {
  return targets.front().gpu && !built_with_cuda() ? "this Stoker was built without the CUDA toolkit" : "";
}

std::unique_ptr<LiveMove> EngineProgram::begin_live_move(const std::shared_ptr<Placement>& target) {
  return std::make_unique<EngineMove>(*this, target);
}

void EngineProgram::empty_cache(bool corrupt) {
  if (!memory_->ledger) return;
  router_.dispatcher.distrust(*memory_->ledger);
  if (!corrupt) return;
  context_.host.events.record(context_.config.name, "kv_distrusted", LogLevel::kWarning,
                              "the KV cache may be corrupt; emptying it, and computing running requests again");
}

void EngineProgram::forget_regions() {
  loading_ = {};
  memory_->ledger.reset();
}

void EngineProgram::describe(Json& status) const {
  status["model"] = context_.config.engine.model;
  const std::shared_ptr<PageLedger>& ledger = memory_->ledger;
  if (!ledger) return;
  status["kv"] = {{"page_tokens", ledger->page_tokens()},
                  {"pages", ledger->capacity()},
                  {"in_use", ledger->in_use()},
                  {"published", ledger->published()},
                  {"cached", ledger->cached()}};
}

Json EngineProgram::serialize() const {
  const PageLedger& ledger = *ledger_of(*memory_);
  Json saved{{"model", model_},
             {"tuning", memory_->setup.tuning},
             {"tuning_file", {tuning_file_.text, WallClock::to_time_t(tuning_file_.written)}},
             {"next_request", router_.dispatcher.next_id()},
             {"pages", kReservedPages + ledger.capacity()},
             {"published", Json::array()}};
  for (const std::string& key : ledger.keys())
    saved["published"].emplace_back(std::pair(key, ledger.find(key).value()));
  return saved;
}

void EngineProgram::inherit(const Json& saved) {
  saved.at("model").get_to(model_);
  memory_->setup = make_setup(context_.place());
  memory_->setup.tuning = saved.at("tuning");
  tuning_file_ = {saved.at("tuning_file").at(0), WallClock::from_time_t(saved["tuning_file"].at(1))};
  router_.dispatcher.skip_to(saved.at("next_request"));
  memory_->ledger = std::make_shared<PageLedger>(kReservedPages, saved.at("pages"), model_.page_tokens);
  memory_->ledger->inherit(saved.at("published"));
}

}  // namespace stoker
