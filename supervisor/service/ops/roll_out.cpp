// The one way in which `restart`, `reload` and `snapshot restore` replace a worker's replicas: prove the successors,
// move the requests to them, and only then end what served before.

#include "base/finally.h"
#include "base/json.h"
#include "supervisor/service/ops/ops.h"

namespace stoker {
namespace {

using Overlap = Routes::Overlap;
using Role = Instance::Role;

constexpr int kTriesOfNewVersion = 3;

Task<bool> fits_beside_current(Service& service, Version& next, const Rollout& rollout) {
  const ObservedState& seen = service.state.seen;
  if (service.state.phase == Phase::kStarting) co_return false;  // what has never served is not worth its room
  // A standby has all the memory that it needs, unless it is waiting for the replica's slabs.
  const bool whole_standby = seen.count(Role::kStandby) > 0 && !seen.shares_slabs;
  if (&next == service.current.get() && whole_standby && rollout.snapshot.empty()) co_return true;
  const bool fits = co_await next.memory().has_room_beside(*service.current);
  if (fits) co_return true;
  co_await until_replaced_are_gone(service);
  co_return co_await next.memory().has_room_beside(*service.current);
}

// Parks the current version if it can. If it cannot, the version starts from its files should it be needed again.
Task<> park_current(Service& service) {
  Version& old = *service.current;
  co_await take_off_device(service);
  try {
    co_await old.memory().save(Memory::Part::kAllButCache);
    co_await old.memory().evict();
  } catch (const Error& error) {
    log_warning("{}: cannot park the old version, and so ends it: {}", service.config.name, error.what());
    old.routes().reset();
  }
}

// Holds new requests, and frees the device for the successor. decide() wakes the current version if that fails.
// With `end_replicas`, they have all exited afterwards.
Task<> make_way(Service& service, bool keep_regions, bool end_replicas) {
  Version& old = *service.current;
  if (service.state.phase == Phase::kRunning) co_await drain(service);
  service.cancel_background();
  if (service.state.phase == Phase::kStarting) {
    old.routes().reset();
  } else {
    if (service.state.phase != Phase::kParked) service.state.wanted.awake = true;
    service.enter(Phase::kParking);
    old.router().release_requests();
    if (end_replicas) {
      for (const Role role : {Role::kActive, Role::kResting}) {
        for (const auto& replica : old.instances.in_place(role))
          dismiss(service, service.current, replica, Clock::now());
      }
      co_await until_replaced_are_gone(service);
    }
    if (!keep_regions) co_await park_current(service);
    // The version keeps its regions and its snapshot, so one replica's room is all that the successor needs.
    if (const Instances::List replicas = old.instances.in_place(Role::kActive); !replicas.empty())
      dismiss(service, service.current, replicas.front(), Clock::now());
    service.enter(Phase::kReplacing);
    co_await until_replaced_are_gone(service);
  }
  co_await old.instances.until_dead_are_gone();
}

Task<Successor> start_successor(Service& service, Version& next, const Rollout& rollout, pid_t replaces, int tries) {
  Successor successor{.attempt = Attempt(Attempt::Cause::kRestart, replaces)};
  successor.attempt.snapshot_first = &next != service.current.get();
  successor.attempt.only_snapshot = rollout.snapshot;
  while (true) {
    try {
      successor.attempt.skipped.clear();
      successor.claim = co_await next.routes().bring_up(Role::kActive, successor.attempt);
      co_return successor;
    } catch (const Error& error) {
      if (--tries == 0 || error.kind() == Error::Kind::kBadInput) throw;
    }
    co_await next.memory().find_room(true);
  }
}

// The first successor proves the version. The others keep up the worker's capacity, as far as there is room for them.
Task<std::vector<Successor>> prove(Service& service, Version& next, const Rollout& rollout, std::vector<pid_t> old) {
  const size_t replicas = service.state.wanted.next_replicas.value_or(service.state.wanted.replicas);
  const int tries = &next != service.current.get() && rollout.snapshot.empty() ? kTriesOfNewVersion : 1;
  old.resize(replicas);
  std::vector<Successor> successors;
  successors.push_back(co_await start_successor(service, next, rollout, old.front(), tries));
  try {
    while (successors.size() < replicas && admission(service.state) == Admission::kServe) {
      const bool room = co_await next.memory().has_room_beside(next);
      if (!room) break;
      successors.push_back(co_await start_successor(service, next, rollout, old[successors.size()], 1));
    }
  } catch (const Error& error) {
    log_warning("{}: starting the other replicas once the old ones have gone: {}", service.config.name, error.what());
  }
  require_one_alive(successors);
  co_return successors;
}

Task<bool> any_is_outdated(Version& next, const std::vector<Successor>& successors) {
  for (const Successor& successor : successors) {
    const bool outdated = co_await next.routes().is_outdated(successor.claim.shared());
    if (outdated) co_return true;
  }
  co_return false;
}

// A replica that has missed its predecessor's last save gets no stop signal, at which it might save over that.
Task<> replace_outdated(Service& service, std::shared_ptr<Version> version, Instances::List replicas) {
  co_await until_replaced_are_gone(service);
  for (const auto& replica : replicas) {
    const bool outdated = co_await version->routes().is_outdated(replica);
    if (!outdated || !replica->in_place()) continue;
    log_info("{}: replacing pid {}, which started before the worker last saved its state", service.config.name,
             replica->pid());
    replica->set_state(Instance::State::kDraining);
    co_await replica->withdraw(after(service.surroundings.drain_timeout()));
    replica->kill();
  }
}

Task<> end_doubt(Service& service, Task<> check) {
  const Finally done([&service] {
    --service.successors_in_doubt;
    service.changed.notify_all();
  });
  co_await check;
}

// Nothing here waits, so no request meets both versions.
void commit(Service& service, const std::shared_ptr<Version>& next, const Rollout& rollout,
            std::vector<Successor>& successors) {
  service.cancel_background();
  if (next == service.current) {
    for (const Role role : {Role::kActive, Role::kResting, Role::kStandby, Role::kParked}) {
      // The spares may be copies of another snapshot than the one that was asked for.
      if ((role == Role::kStandby || role == Role::kParked) && rollout.snapshot.empty()) continue;
      for (const auto& instance : next->instances.in_place(role)) dismiss(service, next, instance);
    }
  } else {
    service.candidate.reset();
    retire(service, std::exchange(service.current, next));
    service.state.failures = {};
  }
  service.adopt(rollout.config);
  for (Successor& successor : successors) promote(service, std::move(successor.claim), successor.attempt);
}

Task<> replace_replicas(Service& service, const Rollout& rollout) {
  if (service.state.phase == Phase::kStopped || service.state.phase == Phase::kFailed) {
    if (!same_program(service.config, rollout.config)) service.current = service.make_version(rollout.config);
    co_return service.adopt(rollout.config);
  }
  const std::string changed = co_await service.current->routes().changed_file();
  const bool unchanged =
      changed.empty() && same_program(service.config, rollout.config) && !rollout.cold && rollout.devices.empty();
  if (unchanged && !rollout.replace) co_return service.adopt(rollout.config);

  const Finally undo([&service] {
    if (service.candidate) retire(service, std::exchange(service.candidate, nullptr));
  });
  // A version that is not getting anywhere is started afresh.
  const Failures& failures = service.state.failures;
  const bool stuck = service.state.phase == Phase::kStarting || failures.exhausted ||
                     (failures.backing_off > 0 && service.state.seen.serving() == 0);
  const bool same_version =
      unchanged && !stuck && (service.current->routes().knows_its_files() || !rollout.snapshot.empty());
  if (!same_version) {
    service.candidate = service.make_version(rollout.config);
    if (!rollout.devices.empty()) service.candidate->moved_to = rollout.devices;
    if (rollout.cold) service.candidate->snapshots_from = WallClock::now();
    co_await service.candidate->routes().prepare();
  } else {
    co_await until_serving(service, 1);
  }
  const std::shared_ptr<Version> next = same_version ? service.current : service.candidate;
  std::vector<pid_t> old;
  for (const auto& replica : service.current->instances.in_place(Role::kActive)) old.push_back(replica->pid());

  const bool fits = co_await fits_beside_current(service, *next, rollout);
  const Overlap overlap = co_await service.current->routes().overlap();
  const bool in_turn = overlap == Overlap::kProofOnly || overlap == Overlap::kNone;
  const bool beside = fits && overlap != Overlap::kNone;
  if (!beside) co_await make_way(service, same_version || fits, in_turn);
  std::vector<Successor> successors = co_await prove(service, *next, rollout, old);
  if (beside && in_turn) {
    co_await make_way(service, true, true);
    const bool outdated = co_await any_is_outdated(*next, successors);
    if (outdated) {
      successors.clear();
      successors = co_await prove(service, *next, rollout, old);
    }
    require_one_alive(successors);
  }
  commit(service, next, rollout, successors);
  if (overlap != Overlap::kUnlessSaved) co_return;
  ++service.successors_in_doubt;
  service.endings.spawn(end_doubt(service, replace_outdated(service, next, next->instances.in_place(Role::kActive))));
}

}  // namespace

Task<Json> roll_out(Service& service, Rollout rollout) {
  try {
    co_await replace_replicas(service, rollout);
    co_return Json();
  } catch (const Error& error) {
    if (!rollout.devices.empty()) throw;  // the move reports it
    const std::string& name = service.config.name;
    const std::string message = rollout.config == service.config
                                    ? formatted("cannot restart {}: {}", name, error.what())
                                    : formatted("cannot start {}: {}; it keeps its old settings", name, error.what());
    service.surroundings.record("rollout_failed", LogLevel::kWarning, message, Json::object());
    throw Error(message);
  }
}

void require_one_alive(std::vector<Successor>& successors) {
  const auto dead = [](const Successor& successor) { return !successor.claim->alive(); };
  if (std::ranges::all_of(successors, dead)) fail("{}", successors.front().claim->describe_death());
  std::erase_if(successors, dead);
}

}  // namespace stoker
