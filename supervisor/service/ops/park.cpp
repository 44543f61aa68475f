// How a worker gives up its device's memory, and gets it back.

#include "base/finally.h"
#include "base/json.h"
#include "supervisor/service/ops/ops.h"

namespace stoker {
namespace {

constexpr Duration kQuietWait = std::chrono::seconds(5);  // a shorter wait for room is an ordinary swap

// A replica that cannot be checkpointed is ended, and the wake starts another by the worker's routes.
Task<> put_to_rest(Service& service, Claim replica, bool end_it) {
  replica->set_state(Instance::State::kDraining);
  co_await replica->withdraw(Clock::now());
  if (end_it) co_return co_await replica->end_gracefully();
  try {
    co_await replica->rest();
    replica->role = Instance::Role::kResting;
    replica.release();
    co_return;
  } catch (const Error& error) {
    log_info("{}: ending pid {}, which was not checkpointed: {}", service.config.name, replica->pid(), error.what());
  }
  if (!replica->suspended()) co_await replica->end_gracefully();
}

void record_park(Service& service, Command::ParkCause cause, const Phases& phases, uint64_t freed) {
  constexpr std::array kCauses{"command", "idle", "room"};
  constexpr std::array kWhy{"", " as it was idle", " to make room"};
  const auto index = static_cast<size_t>(cause);
  Json details = to_json(phases);
  details["cause"] = kCauses.at(index);
  const std::string message = formatted("parked the worker{}, in {}, with {} of regions", kWhy.at(index),
                                        format_duration(phases.total()), format_bytes(freed));
  service.surroundings.record("parked", LogLevel::kInfo, message, details);
  details["time"] = format_time(WallClock::now());
  service.state.history.last_park = to_text(details);
  ++service.state.history.counts["parks"];
}

// The version is held because a rollout may replace it meanwhile.
Task<> prepare_wake(std::shared_ptr<Version> version) {
  try {
    co_await version->routes().prepare_wake();
    co_await version->memory().evict();  // which counts the copy's RAM
  } catch (const Error& error) {
    log_warning("{}: cannot prepare its wake: {}", version->config.name, error.what());
  }
}

}  // namespace

Task<Json> park(Service& service, Command::ParkCause cause) {
  if (service.state.phase != Phase::kRunning) co_return Json();
  Memory& memory = service.current->memory();
  Phases phases;
  try {
    const Instant last_request = service.gate.last_left();
    co_await memory.save(Memory::Part::kReadOnly);
    phases.end("copy_while_serving");
    const bool used = service.gate.busy() || service.gate.last_left() != last_request;
    if (cause == Command::ParkCause::kIdle && used) co_return Json();

    const Instant stopped_serving = Clock::now();
    const std::string unfinished = co_await drain(service);
    if (!unfinished.empty()) fail("{}", unfinished);
    phases.end("drain");
    service.state.wanted.awake = true;  // the undo: if a step fails from here on, the worker wakes
    service.enter(Phase::kParking);
    co_await take_off_device(service, memory.parks_to_snapshot());
    phases.end("checkpoint");
    co_await memory.save(Memory::Part::kAll);
    phases.end("copy");
    const uint64_t freed = co_await memory.evict();
    phases.end("release");

    service.state.history.park_time = Clock::now() - stopped_serving;
    service.state.wanted.awake = false;
    service.enter(Phase::kParked);
    record_park(service, cause, phases, freed);
    if (service.state.seen.shares_slabs) service.upkeep = service.watch(prepare_wake(service.current));
    co_return Json();
  } catch (const Error& error) {
    service.state.history.park_tried_at = Clock::now();
    const std::string message = formatted("cannot park {}: {}", service.config.name, error.what());
    service.surroundings.record("park_failed", LogLevel::kWarning, message, Json::object());
    throw Error(message, error.kind());
  }
}

Task<std::string> drain(Service& service) {
  const ServiceState& state = service.state;
  service.enter(Phase::kDraining);
  // The requests that are held meanwhile must not run out of patience.
  const Duration limit = std::min(service.surroundings.drain_timeout(), service.config.hold_timeout / 2);
  const auto over = [&] {
    if (state.seen.serving() > 0) return service.gate.inside() == 0;
    // A rollout need not wait for a version that keeps crashing.
    return state.activity == Activity::kRollingOut && (state.failures.backing_off > 0 || state.failures.exhausted);
  };
  const bool in_time = co_await service.changed.until(over, after(limit));
  if (in_time) co_return "";
  service.gate.mark();  // no swap tries again while these requests run
  if (service.gate.inside() == 0) co_return formatted("it was still recovering after {}", format_duration(limit));
  co_return formatted("{} of its requests had not ended after {}", service.gate.inside(), format_duration(limit));
}

Task<> take_off_device(Service& service, bool end_all) {
  service.cancel_background();
  const Instances& instances = service.current->instances;
  for (const auto& standby : instances.in_place(Instance::Role::kStandby)) standby->kill();
  if (end_all) {
    for (const auto& spare : instances.in_place(Instance::Role::kParked)) spare->kill();
  }
  std::list<Job> resting;
  for (const auto& replica : instances.in_place(Instance::Role::kActive))
    resting.emplace_back(put_to_rest(service, Claim(replica), end_all));
  for (Job& job : resting) co_await job.join();
}

Task<> wake(Service& service) {
  ServiceState& state = service.state;
  Attempt attempt(Attempt::Cause::kWake);
  co_await service.upkeep.join();  // prepare_wake() has begun what this would do anew
  Instant log_at = after(kQuietWait);
  const auto keep_waiting = [&](const std::string& holdup) {
    if (Clock::now() > log_at) {
      log_info("{}: waiting to wake, as {}", service.config.name, holdup);
      log_at = kNever;
    }
    state.holdup = holdup;
    service.update();
    // With no request waiting, a command may as well be carried out on the parked worker.
    return service.gate.waiting() > 0 || state.wanted.waiters > 0 ||
           (state.wanted.awake && state.wanted.commands.empty());
  };
  {
    const Finally forget_holdup([&state] { state.holdup.clear(); });
    Task<bool> bringing_back = service.current->memory().bring_back(keep_waiting);
    const bool has_room = co_await bringing_back;
    if (!has_room) {
      state.wanted.awake = false;
      co_return service.enter(Phase::kParked);
    }
  }
  attempt.phases.end("room");
  co_await add_replica(service, std::move(attempt));
}

}  // namespace stoker
