#include "supervisor/runtimes/builtin/engine_runtime.h"

#include <sys/stat.h>

#include <algorithm>

#include "base/install.h"
#include "base/json.h"
#include "base/parallel.h"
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

Json to_json(const Histogram& histogram) {
  return {{"bounds_s", Histogram::kBoundsSeconds}, {"counts", histogram.counts}, {"sum_s", histogram.sum_seconds}};
}

}  // namespace

Task<> EngineRuntime::prepare() {
  Job choosing(choose_device(built_with_cuda()));  // waking the driver takes a tenth of a second
  co_await find_model();
  co_await choosing.join();
  if (!built_with_cuda() && context_.wanted_device() == "auto" && context_.host.driver.why_no_gpus().empty()) {
    log_warning("{}: this host has a GPU, but Stoker was built without the CUDA toolkit; using the CPU",
                context_.config.name);
  }
  home_->setup = make_setup(context_.place());
  co_await read_tuning();
  Rooms::Turn turn = co_await make_room_to_load();
  begin_loading(std::move(turn));
}

// If there is no room to be had, it is the loader that says so, with the exact figures.
Task<Rooms::Turn> EngineRuntime::make_room_to_load() {
  if (context_.host.config.workers.size() == 1 || home_->loaded()) co_return nullptr;
  const uint64_t missing = regions_bytes() - std::min(regions_bytes(), home_->site->resident_bytes());
  co_return co_await make_room(missing + replicas_bytes(context_.place()));
}

Task<> EngineRuntime::read_tuning() {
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
  home_->setup.tuning = tuning_file_.text;
}

void EngineRuntime::keep_tuning(EngineSite& home, std::string tuning) {
  if (tuning.empty() || tuning == home.setup.tuning) return;
  home.setup.tuning = std::move(tuning);
  if (!context_.config.engine.tuning.empty()) return;
  tuning_file_ = {home.setup.tuning, WallClock::now()};
  saving_.spawn(in_thread([path = context_.host.state.tuning(context_.config.name), text = home.setup.tuning] {
    write_file_atomically(path, text);
  }));
}

// A file that the config names is among files(), and the engine's own tuning may be a completed form of it.
TuningFile EngineRuntime::tuning() const {
  return context_.gpu() && context_.config.engine.tuning.empty() ? tuning_file_ : TuningFile{};
}

std::vector<fs::path> EngineRuntime::files() const {
  std::vector<fs::path> files = model_.files;
  if (!context_.config.engine.tuning.empty()) files.push_back(context_.config.engine.tuning);
  return files;
}

Task<> EngineRuntime::find_model() {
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
  model_.page_bytes = answer.at("page_bytes");
  model_.page_tokens = answer.at("page_tokens");
  model_.max_context = answer.at("max_context");
}

EngineSetup EngineRuntime::make_setup(const Place& place) const {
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
      .decode_sms = engine.decode_sms,
  };
}

Identity EngineRuntime::identity() const {
  Identity identity = common_identity();
  const EngineSetup& setup = home_->setup;
  identity["model"] = setup.folder;
  identity["max_context"] = std::to_string(setup.max_context);
  identity["max_sequences"] = std::to_string(setup.max_sequences);
  identity["max_step_tokens"] = std::to_string(setup.max_step_tokens);
  identity["max_json_depth"] = std::to_string(setup.max_json_depth);
  if (setup.fp8) identity["quantize"] = "fp8";
  if (setup.decode_sms != 0) identity["decode_sms"] = std::to_string(setup.decode_sms);
  if (!context_.config.engine.tuning.empty()) identity["tuning"] = context_.config.engine.tuning;
  identity["engine"] = own_program("stoker-worker");
  if (!context_.gpu()) identity["threads"] = std::to_string(setup.threads);
  return identity;
}

std::shared_ptr<Instance> EngineRuntime::make_instance(Instance::Role role) {
  begin_loading();
  return std::make_shared<EngineInstance>(role, *this, home_);
}

void EngineRuntime::begin_loading(Rooms::Turn turn) {
  RegionStore& regions = home_->site->regions;
  if ((regions.has_or_awaits(kWeightsRegion) && regions.has_or_awaits(kKvRegion)) || loading_.running()) return;
  regions.expect();
  loading_ = Job(load_regions(std::move(turn)));
}

// Runs beside the instances that start meanwhile, which wait for the regions only when they need them.
Task<> EngineRuntime::load_regions(Rooms::Turn turn) {
  const Instant began = Clock::now();
  const std::shared_ptr<EngineSite> home = home_;
  try {
    Task<> loading = turn ? run_loader(home) : load_out_of_turn(home);
    co_await loading;
  } catch (const Error& error) {
    home->site->regions.fail_waiters(error);
    co_return;
  }
  const auto& regions = home->site->regions.regions();
  log_info("{}: loaded {} of weights onto {} in {}, beside a KV cache of {} ({} tokens)", context_.config.name,
           format_bytes(regions.at(kWeightsRegion).bytes), context_.device(), format_duration(Clock::now() - began),
           format_bytes(regions.at(kKvRegion).bytes), int64_t{ledger_of(*home)->capacity()} * model_.page_tokens);
}

// The room is most likely still its own, but a neighbour may have woken into it since it was last loaded.
Task<> EngineRuntime::load_out_of_turn(std::shared_ptr<EngineSite> home) {
  std::exception_ptr refusal;
  try {
    co_await run_loader(home);
    co_return;
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::kBadInput) throw;
    refusal = std::current_exception();
  }
  const Rooms::Turn turn = co_await make_room_to_load();
  if (!turn) std::rethrow_exception(refusal);
  co_await run_loader(home);
}

Task<> EngineRuntime::run_loader(std::shared_ptr<EngineSite> home) {
  Phases phases;
  try {
    const Claim loader = crew_.add(std::make_shared<EngineInstance>(Instance::Role::kLoader, *this, home));
    co_await loader->start(phases);
  } catch (const Error&) {
    if (!home->loaded()) throw;
  }
}

const std::shared_ptr<PageLedger>& EngineRuntime::ledger_of(EngineSite& home) const {
  if (!home.ledger) {
    const auto pages = static_cast<int32_t>(home.site->regions.regions().at(kKvRegion).bytes / model_.page_bytes);
    home.ledger = std::make_shared<PageLedger>(kReservedPages, pages, model_.page_tokens);
  }
  return home.ledger;
}

uint64_t EngineRuntime::replicas_bytes(const Place& place) const {
  return place.gpu ? kInstanceGpuBytes * (context_.config.replicas + context_.config.standby + 1) : 0;
}

uint64_t EngineRuntime::regions_bytes() const {
  const uint64_t configured = context_.config.engine.kv_cache_bytes;
  const uint64_t pages = configured != 0
                             ? configured / model_.page_bytes
                             : divide_up(std::min(home_->setup.max_context, kUsefulKvTokens), model_.page_tokens) + 1;
  return model_.weights_bytes + (kReservedPages + pages) * model_.page_bytes;
}

std::vector<Extent> EngineRuntime::used_parts(const RegionHandle& region) const {
  if (region.name != kKvRegion) return Runtime::used_parts(region);
  std::vector<Extent> parts;
  for (const int32_t page : ledger_of(*home_)->occupied())
    parts.push_back({page * model_.page_bytes, model_.page_bytes});
  return parts;
}

std::string EngineRuntime::why_no_move(const Place& target) const {
  return target.gpu && !built_with_cuda() ? "this Stoker was built without the CUDA toolkit" : "";
}

std::unique_ptr<LiveMove> EngineRuntime::begin_live_move(const std::shared_ptr<Site>& target) {
  return std::make_unique<EngineMove>(*this, target);
}

Task<bool> EngineRuntime::has_room() { co_return true; }  // the loader left room for the instances in transit

void EngineRuntime::distrust_regions() {
  if (!home_->ledger) return;
  dispatcher_.distrust(*home_->ledger);
  context_.host.events.record(context_.config.name, "kv_distrusted", LogLevel::kWarning,
                              "the KV cache may be corrupt; emptying it, and computing running requests again");
}

void EngineRuntime::forget_regions(bool files_changed) {
  loading_ = {};
  home_->ledger.reset();
  if (files_changed) dispatcher_.abort_all(503, "the model's files changed while the request was running", true);
}

void EngineRuntime::describe(Json& status) const {
  const Dispatcher::Totals& totals = dispatcher_.totals();
  status["model"] = context_.config.engine.model;
  status["requests"]["running"] = dispatcher_.running_requests();
  status["requests"]["waiting"] =
      gate_.waiting() + gate_.inside() - std::min(gate_.inside(), dispatcher_.running_requests());
  status["requests"]["preemptions"] = totals.preemptions;
  status["tokens"] = {
      {"prompt", totals.prompt_tokens}, {"cached", totals.cached_tokens}, {"generated", totals.generated_tokens}};
  status["latency"] = {{"first_token", to_json(latencies_.first_token)}, {"token_gap", to_json(latencies_.token_gap)}};
  const std::shared_ptr<PageLedger>& ledger = home_->ledger;
  if (!ledger) return;
  status["kv"] = {{"page_tokens", ledger->page_tokens()},
                  {"pages", ledger->capacity()},
                  {"in_use", ledger->in_use()},
                  {"published", ledger->published()},
                  {"cached", ledger->cached()}};
}

}  // namespace stoker
