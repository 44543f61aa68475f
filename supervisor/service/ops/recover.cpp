// From a replica's death to its successor's first request. decide() comes between the first function and the next.

#include "base/finally.h"
#include "base/json.h"
#include "supervisor/policy/routes.h"
#include "supervisor/service/ops/ops.h"

namespace stoker {
namespace {

using Cause = Attempt::Cause;

// A replica that has served this long, or has done any work, was not in a crash loop.
constexpr Duration kStableAfter = std::chrono::seconds(10);
// What has never worked is not tried for long: someone is waiting to hear why.
constexpr int kRetriesOfFirstStart = 2;

// The version is held because the instance refers to it.
Task<> record_death(Service& service, std::shared_ptr<Version> /*version*/, std::shared_ptr<Instance> instance) {
  co_await instance->until(Instance::State::kExited, after(kReapingPatience));
  const Death& death = instance->death();
  Json details{{"pid", instance->pid()}, {"role", to_string(instance->role)}, {"cause", death.cause}};
  if (death.status) {
    if (instance->role == Instance::Role::kLoader && death.status->ok()) co_return;
    details["signal"] = death.status->signal == 0 ? Json() : Json(death.status->signal);
    details["exit_code"] = death.status->signal == 0 ? Json(death.status->code) : Json();
    details["out_of_memory"] = death.status->out_of_memory;
  }
  details["requests"] = death.requests;
  details["last_lines"] = instance->last_lines();
  ++service.state.history.counts["deaths"];
  service.surroundings.record("death", LogLevel::kWarning, instance->describe_death(), details);
}

bool out_of_tries(const Service& service, const Attempt& attempt) {
  const int limit = service.config.restart_limit;
  return service.state.seen.serving() == 0 &&
         service.state.failures.in_a_row >
             (attempt.cause == Cause::kStart ? std::min(limit, kRetriesOfFirstStart) : limit);
}

// A worker whose other replicas serve never gives up, but past its limit it tries at most once a second.
Duration wait_before_try(const Service& service) {
  const Failures& failures = service.state.failures;
  if (service.state.seen.count(Instance::Role::kStandby) > 0) return {};
  const int beside = service.state.seen.serving() > 0 ? failures.beside_others : 0;
  const Duration wait = backoff(failures.in_a_row + beside, service.config.restart_backoff);
  return beside > service.config.restart_limit ? std::max<Duration>(wait, std::chrono::seconds(1)) : wait;
}

Task<> back_off(Service& service, Duration wait) {
  ++service.state.failures.backing_off;
  service.update();
  const Finally over([&service] { --service.state.failures.backing_off; });
  co_await sleep_for(wait);
}

// Gives the failure, or nothing if the replica serves.
Task<std::optional<Error>> try_routes(Service& service, Attempt& attempt) {
  try {
    attempt.skipped.clear();
    // After a death clients come first, and a missing snapshot is taken afterwards.
    attempt.snapshot_first = service.state.phase == Phase::kStarting;
    Claim claim = co_await service.current->routes().bring_up(Instance::Role::kActive, attempt);
    if (!claim->alive()) fail("{}", claim->describe_death());
    promote(service, std::move(claim), attempt);
    co_return std::nullopt;
  } catch (const Error& error) {
    co_return error;
  } catch (const std::runtime_error& error) {
    co_return Error(error.what());
  }
}

void record_promotion(Service& service, pid_t pid, const Attempt& attempt) {
  History& history = service.state.history;
  const bool recovery = attempt.cause == Cause::kDeath;
  const bool wrote_snapshot = attempt.route == Route::kCold && !attempt.snapshot.empty();
  std::string way =
      formatted("the {} route{}", to_string(attempt.route), wrote_snapshot ? " and its new snapshot" : "");
  if (attempt.route == Route::kParked)
    way = attempt.cause == Cause::kWake ? "waking the parked worker" : "a parked spare";
  const std::string message = formatted("pid {} is serving on {}, by {}, after {}", pid, service.current->device(), way,
                                        format_duration(attempt.phases.total()));
  Json details = to_json(attempt);
  details["pid"] = pid;
  if (attempt.cause == Cause::kWake) {
    details["regions"] = service.current->memory().last_load();
    history.wake_time = attempt.phases.total() - attempt.phases.list().front().second;
    ++history.counts["wakes"];
  }
  service.surroundings.record(recovery ? "recovery" : "ready", LogLevel::kInfo, message, details);
  if (attempt.cause == Cause::kScale) return;
  details["time"] = format_time(WallClock::now());
  history.last_recovery = to_text(details);
  if (!recovery) return;
  ++history.recoveries[attempt.route];
  for (const auto& [phase, time] : attempt.phases.list()) history.recovery_time[attempt.route][phase] += time;
}

}  // namespace

void note_death(Service& service, const std::shared_ptr<Version>& version, const std::shared_ptr<Instance>& instance) {
  const Death& death = instance->death();
  // Bad input is reported once, by the operation that met it.
  if (!death.planned && death.fault != Fault::Kind::kBadInput)
    service.endings.spawn(record_death(service, version, instance));
  if (!death.was_serving || version != service.current || !service.state.wanted.running) return;

  Failures& failures = service.state.failures;
  const bool worked = std::exchange(failures.progress, version->router().progress()) != version->router().progress();
  if (worked || Clock::now() - service.state.history.promoted_at > kStableAfter) failures.in_a_row = 0;
  if (service.lost.empty() && service.recoveries.empty()) ++failures.in_a_row;  // replicas that die together count once
  failures.last = instance->describe_death();
  service.lost.push_back(instance);
}

std::shared_ptr<Instance> take_lost(Service& service) {
  if (service.lost.empty()) return nullptr;
  const std::shared_ptr<Instance> oldest = service.lost.front();
  service.lost.pop_front();
  return oldest;
}

Task<> recover(Service& service, std::shared_ptr<Instance> lost) {
  Attempt attempt(service.state.seen.serving() == 0 ? Cause::kStart : Cause::kScale);
  if (lost) {
    attempt = Attempt(Cause::kDeath, lost->pid(), lost->death().noticed);
    attempt.phases.end("notice");
    // A death is noticed before its exit status is known. Where there will be a wait anyway, there is time to learn it.
    if (out_of_tries(service, attempt) || wait_before_try(service) > Duration::zero()) {
      co_await lost->until(Instance::State::kExited, after(std::chrono::seconds(1)));
      service.state.failures.last = lost->describe_death();
    }
    lost.reset();
  }
  co_await add_replica(service, std::move(attempt));
}

Task<> add_replica(Service& service, Attempt attempt) {
  Failures& failures = service.state.failures;
  Memory& memory = service.current->memory();
  while (!out_of_tries(service, attempt)) {
    if (const Duration wait = wait_before_try(service); wait > Duration::zero()) {
      co_await back_off(service, wait);
      attempt.phases.end("backoff");
    }
    if (service.state.seen.serving() >= service.state.wanted.replicas) co_return;
    const std::optional<Error> error = co_await try_routes(service, attempt);
    if (!error) co_return;

    int& count = service.state.seen.serving() == 0 ? failures.in_a_row : failures.beside_others;
    const int before = count;
    count = (error->kind() == Error::Kind::kBadInput ? std::max(count, service.config.restart_limit) : count) + 1;
    const bool is_news = std::exchange(failures.last, error->what()) != error->what();
    const bool again = !out_of_tries(service, attempt);
    if (again && is_news) log_warning("{}: cannot start an instance: {}", service.config.name, failures.last);
    service.update();
    const bool moved = co_await memory.find_room(again);
    if (moved) count = before;
  }
  failures.exhausted = true;
  failures.details = to_text(to_json(attempt));
}

void promote(Service& service, Claim claim, Attempt& attempt) {
  ServiceState& state = service.state;
  const pid_t pid = claim->pid();
  claim->enlist();
  claim.release();
  attempt.phases.end("hand_over");
  service.current->memory().end_reservation();
  state.history.promoted_at = Clock::now();
  if (attempt.cause != Cause::kDeath) state.failures.in_a_row = 0;
  state.failures.beside_others = 0;
  state.failures.exhausted = false;
  // Memory may have come free, so what has failed in the background is worth another try.
  for (auto& [upkeep, failures] : state.upkeep_failures) failures.retry_at = {};
  if (state.phase != Phase::kRunning && state.phase != Phase::kDraining) service.enter(Phase::kRunning);
  record_promotion(service, pid, attempt);
}

Task<> until_serving(Service& service, int replicas, bool in_operation) {
  ServiceState& state = service.state;
  ++state.wanted.waiters;
  const Finally done([&service] {
    --service.state.wanted.waiters;
    service.changed.notify_all();
  });
  service.changed.notify_all();
  const Instant patience = after(service.config.hold_timeout);
  while (true) {
    if (state.failures.exhausted && (!state.wanted.running || in_operation))
      fail("cannot start {}: {}", service.config.name, state.failures.last);
    if (!state.wanted.running || (!state.holdup.empty() && Clock::now() > patience)) fail("{}", service.refusal());
    const int serving = state.phase == Phase::kRunning || state.phase == Phase::kDraining ? state.seen.serving() : 0;
    if (serving >= std::min(replicas, state.wanted.replicas)) co_return;
    if (serving > 0 && state.failures.beside_others > service.config.restart_limit)
      fail("only {} of {} replicas are serving: {}", serving, replicas, state.failures.last);
    co_await service.changed.wait();
  }
}

}  // namespace stoker
