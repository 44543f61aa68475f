#pragma once

#include "supervisor/service/service.h"

// A worker's operations, and the steps that they share. Each is a coroutine whose undo is the destructors of its
// locals, so it may be cancelled at any wait. decide() undoes the phase that one leaves behind.

namespace stoker {

// recover.cpp
void note_death(Service& service, const std::shared_ptr<Version>& version, const std::shared_ptr<Instance>& instance);
// The replica that has waited longest to be replaced, or null.
std::shared_ptr<Instance> take_lost(Service& service);
// These add one replica to the current version, in place of `lost` if there is one.
Task<> recover(Service& service, std::shared_ptr<Instance> lost);
Task<> add_replica(Service& service, Attempt attempt);
// Gives requests to an instance of the current version.
void promote(Service& service, Claim claim, Attempt& attempt);
// Wakes the worker if need be. Throws an Error if it fails or is stopped first. A worker that is out of tries does
// not fail while a rollout may still mend it, so an operation, which that rollout may be waiting for, gives up sooner.
Task<> until_serving(Service& service, int replicas, bool in_operation = true);

// roll_out.cpp
Task<Json> roll_out(Service& service, Rollout rollout);
struct Successor {
  Claim claim;
  Attempt attempt;
};
// Drops those that have died while they waited, and throws an Error if none is left.
void require_one_alive(std::vector<Successor>& successors);

// park.cpp
Task<Json> park(Service& service, Command::ParkCause cause);
// Holds new requests until those in progress have ended. If they do not end in time, it says so.
Task<std::string> drain(Service& service);
// Checkpoints the replicas, and ends those that cannot be, and the standbys. With `end_all`, no instance is kept.
Task<> take_off_device(Service& service, bool end_all = false);
Task<> wake(Service& service);

// migrate.cpp
Task<Json> migrate(Service& service, std::vector<std::string> devices, bool force);
// `details` has "from" and "to". The second gives the Error to throw.
void record_move(Service& service, const Json& details);
Error record_failed_move(Service& service, const std::vector<std::string>& devices, const Error& error);

// snapshot.cpp
Task<Json> create_snapshot(Service& service);
Task<> keep_up(Service& service, Upkeep upkeep);

// end.cpp
// Ends an instance in the background. A replica may first finish its requests until the deadline.
void dismiss(Service& service, const std::shared_ptr<Version>& version, const std::shared_ptr<Instance>& instance,
             Instant deadline = kNever);
// Ends a version that is not the current one in the background, after its requests.
void retire(Service& service, const std::shared_ptr<Version>& version);
Task<> until_replaced_are_gone(Service& service);
// Ends every request and process of a worker that is stopping or has failed, and drops its regions.
Task<> clear(Service& service);

}  // namespace stoker
