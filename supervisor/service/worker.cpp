#include "supervisor/service/worker.h"

#include "supervisor/instance/devices.h"
#include "supervisor/instance/serialization.h"
#include "supervisor/runtimes/builtin/engine_program.h"
#include "supervisor/runtimes/command/command_router.h"
#include "supervisor/service/ops/ops.h"

namespace stoker {
namespace {

std::unique_ptr<Program> make_program(WorkerContext& context, std::unique_ptr<Router>& router) {
  if (context.config.command) {
    router = std::make_unique<CommandRouter>(context);
    return std::make_unique<CommandProgram>(context);
  }
  router = std::make_unique<EngineRouter>(context);
  return std::make_unique<EngineProgram>(context, static_cast<EngineRouter&>(*router));
}

Surroundings surroundings_on(Host& host, const std::string& name) {
  const auto log = std::make_shared<LogFile>(host.state.log(name));
  log->create();  // so that `stoker logs` knows a worker that has written nothing
  return {.make_version = [&host, log](const WorkerConfig& config,
                                       Gate& gate) { return std::make_shared<HostedVersion>(host, config, gate, log); },
          .record =
              [&host, name](std::string_view event, LogLevel level, const std::string& message, const Json& details) {
                // `stoker serve` ends with this very message if its worker cannot start.
                const bool said_at_exit = event == "failed" && host.config.file.empty() && details["cause"] == "start";
                host.events.record(name, event, said_at_exit ? std::nullopt : std::optional(level), message, details);
              },
          .drain_timeout = [&host] { return host.config.drain_timeout; }};
}

}  // namespace

HostedVersion::HostedVersion(Host& host, const WorkerConfig& initial, Gate& gate, std::shared_ptr<LogFile> log)
    : Version(initial),
      context{host, config, moved_to, snapshots_from, instances, gate, std::move(log), host.budget.make_placement()},
      program(make_program(context, request_router)),
      launcher(context, *program, *request_router),
      device_memory(context, *program, launcher) {
  if (config.device.starts_with("cpu")) context.placement->devices = {{.cpu = config.device}};
}

std::shared_ptr<Worker> Worker::make(Host& host, const WorkerConfig& config) {
  const auto worker = std::make_shared<Worker>(host, config);
  host.budget.enroll(worker);
  return worker;
}

Worker::Worker(Host& host, const WorkerConfig& config)
    : Controller(config, surroundings_on(host, config.name)), host_(host) {}

Task<> Worker::serve(Exchange& exchange) {
  const int limit = host_.config.limits.max_queue;
  if (std::cmp_greater_equal(service_.gate.waiting() + service_.gate.inside(), limit)) {
    co_return exchange.refuse(429,
                              formatted("{} has {} requests already, which is its max_queue", config().name, limit),
                              "queue_full", {{"Retry-After", "1"}});
  }
  co_await resume(exchange, Json());
}

// A request that a version has released comes back through the gate, to whichever version serves next.
Task<> Worker::resume(Exchange& exchange, Json journal) {
  const Instant arrived = Clock::now();
  const std::function<Task<Json>(Router&)> serve = [&](Router& router) {
    return router.serve(exchange, arrived, journal);
  };
  do {
    journal = co_await admit(arrived, exchange.demand, serve);
  } while (!journal.is_null());
}

Task<> Worker::look_for_change(Instant deadline) {
  const std::shared_ptr<Version> version = service_.current;
  co_await hosted(*version).launcher.look_for_change(deadline);
}

bool Worker::uses(const Place& place) const {
  return service_.state.wanted.running && index_of(place, placement().devices).has_value();
}

Task<> Worker::move_to(Devices targets, bool force) {
  std::vector<std::string> names;
  for (const Place& target : targets) names.push_back(target.name());
  const std::shared_ptr<Version> version = service_.current;
  if (!hosted(*version).program->must_start_anew_on(targets)) co_return co_await migrate(names, force);
  Phases phases;
  try {
    co_await hosted(*version).device_memory.find_targets(names, force);
    co_await start_anew_on(keys_of(targets));
  } catch (const Error& error) {
    throw record_failed_move(service_, names, error);
  }
  phases.end("rollout");
  Json details = to_json(phases);
  details.update({{"from", version->device()}, {"to", names_of(targets)}});
  record_move(service_, details);
}

Task<> Worker::leave_device(Place place) {
  const Devices devices = placement().devices;
  const std::optional<Devices> targets =
      co_await replace_device(devices, index_of(place, devices).value(), host_.driver, host_.config, host_.budget);
  if (!targets) fail("cannot move {}: there is no other device like {}", config().name, place.name());
  co_await move_to(*targets, false);
}

Task<std::vector<RegionHandle>> Worker::copy_regions() {
  co_await wake();
  const std::shared_ptr<Version> version = service_.current;
  co_return co_await hosted(*version).device_memory.copy_regions();
}

bool Worker::owns(const Placement& placement) const {
  const auto has_it = [&placement](const auto& version) {
    return hosted(*version).context.placement.get() == &placement;
  };
  return std::ranges::any_of(service_.versions(), has_it);
}

Occupant Worker::occupancy(const Place& place) const {
  const ServiceState& known = service_.state;
  uint64_t bytes = 0;
  for (const auto& version : service_.versions()) {
    const std::optional<size_t> device = index_of(place, hosted(*version).context.devices());
    if (device) bytes += hosted(*version).device_memory.bytes(*device);
  }
  return {.bytes = bytes,
          .pinned = config().pinned || !current().device_memory.why_no_parking().empty(),
          .settled = state() == WorkerState::kReady && known.wanted.commands.empty() && service_.outgoing.empty() &&
                     !service_.gate.has_marked(),
          .busy = service_.gate.busy(),
          .awake_since = known.history.promoted_at,
          .last_used = std::max(service_.gate.last_left(), known.history.promoted_at),
          .swap_time = known.history.park_time + known.history.wake_time};
}

void Worker::freeze(bool frozen) {
  service_.state.wanted.frozen = frozen;
  if (frozen) service_.upkeep = {};
  service_.update();
}

std::string Worker::why_unsettled() {
  const ServiceState& known = observe();
  const bool steady = known.wanted.running
                          ? state() == WorkerState::kReady || (known.phase == Phase::kParked && !known.wanted.awake)
                          : state() == WorkerState::kStopped || state() == WorkerState::kFailed;
  if (!steady || known.seen.clearing) return formatted("{} is {}", config().name, to_string(state()));
  const auto in_place = [](const auto& instance) { return processes_of(*instance).can_be_serialized(); };
  const bool quiet = known.wanted.commands.empty() && known.seen.recoveries + known.seen.outgoing == 0 &&
                     std::ranges::all_of(current().instances.all(), in_place);
  return quiet ? "" : formatted("{} has an instance that is starting or ending", config().name);
}

Json Worker::serialize(const KeepFd& keep) const {
  const HostedVersion& version = current();
  Json saved{{"name", config().name},
             {"state", service_.state},
             {"moved_to", version.moved_to},
             {"snapshots_from", version.snapshots_from.time_since_epoch()}};
  if (!service_.state.wanted.running) return saved;
  saved["placement"] = stoker::serialize(placement(), keep);
  saved["program"] = version.program->serialize();
  saved["launcher"] = version.launcher.serialize();
  saved["counts_resting"] = version.device_memory.counts_resting_processes();
  saved["instances"] = Json::array();
  for (const auto& instance : version.instances.all())
    saved["instances"].push_back(processes_of(*instance).serialize(keep));
  return saved;
}

void Worker::inherit(const Json& saved, const TakeFd& take) {
  HostedVersion& version = current();
  saved.at("state").get_to(service_.state);
  saved.at("moved_to").get_to(version.moved_to);
  version.snapshots_from = WallClock::time_point(saved.at("snapshots_from").get<Duration>());
  service_.adopt(config());
  if (!service_.state.wanted.running) return;

  stoker::inherit(*version.context.placement, host_, saved.at("placement"), take);
  EventLoop::current().post([placement = version.context.placement] { placement->parked.pin(); });
  version.program->inherit(saved.at("program"));
  for (const Json& each : saved.at("instances")) {
    const std::shared_ptr<ProcessInstance> instance = version.program->make_instance(each.at("role"));
    Claim claim = version.instances.add(instance);
    instance->inherit(each, take);
    if (instance->role == Instance::Role::kActive) instance->enlist();
    claim.release();
  }
  version.launcher.inherit(saved.at("launcher"));
  if (saved.at("counts_resting")) service_.endings.spawn(version.device_memory.count_resting_processes());
}

std::vector<const Sandbox*> Worker::sandboxes() const {
  std::vector<const Sandbox*> found;
  for (const auto& instance : current().instances.all()) found.push_back(processes_of(*instance).sandbox());
  return found;
}

}  // namespace stoker
