#pragma once

#include <memory>
#include <string>
#include <vector>

#include "supervisor/instance/instances.h"
#include "supervisor/instance/router.h"
#include "supervisor/service/attempt.h"
#include "supervisor/service/state.h"

// What the controller and its operations act on. They touch no process or device but through these interfaces, so the
// tests can simulate them. Every task here has a deadline of its own, throws an Error, and may be cancelled.

namespace stoker {

// How a version comes by an instance that has passed the canary.
class Routes {
 public:
  virtual ~Routes() = default;

  // Finds the files and chooses the device, but takes no memory there. bring_up() does this too.
  virtual Task<> prepare() = 0;
  // Such as "/srv/app.py has changed". Empty if the files hold what the instances and regions were made from.
  virtual Task<std::string> changed_file() = 0;
  // Tries each route in turn. A parked spare comes back suspended.
  virtual Task<Claim> bring_up(Instance::Role role, Attempt& attempt) = 0;
  // Starts an instance for the purpose, dumps it, and proves the snapshot by restoring it. Without `anew`, one that
  // the store has will do. Gives the reply to `snapshot create`.
  virtual Task<Json> take_snapshot(bool anew) = 0;
  // For a parked version whose replicas were ended: restores a checkpointed copy of its snapshot, for the wake to use.
  virtual Task<> prepare_wake() { co_return; }
  // Kills every instance and drops the regions. The next instance starts from the files.
  virtual void reset() = 0;
  // Fills in `has_reference`, `lacks_snapshot` and `can_checkpoint`.
  virtual void observe(ObservedState& seen) const = 0;

  // How far a successor may overlap this version's replicas.
  enum class Overlap : uint8_t {
    kFull,
    kUnlessSaved,  // fully, but the program may turn out to save state as it ends
    kProofOnly,    // the program saves state, so a successor may serve only once the replicas have ended
    kNone,         // a replica holds a lock or a port that a successor would need
  };
  virtual Task<Overlap> overlap() { co_return Overlap::kFull; }
  // Whether the worker has saved state since this instance read it.
  virtual Task<bool> is_outdated(std::shared_ptr<Instance> /*instance*/) { co_return false; }
  // False if changed_file() may miss a change. A restart then makes a new version.
  virtual bool knows_its_files() const { return true; }
};

// A version's way to other devices. Until commit(), destroying it leaves the version where it was.
class Move {
 public:
  virtual ~Move() = default;

  // For a parked version: whether commit() alone would do, as it could wake there from what is parked.
  virtual Task<bool> can_wake_there() = 0;
  virtual Task<> copy_while_serving(Phases& phases) = 0;
  // Whether the replicas may serve on during the next two steps.
  virtual bool live() const = 0;
  virtual Task<> copy_the_rest(Phases& phases) = 0;
  virtual Task<Claim> start_replica(Attempt& attempt) = 0;
  // Gives {"from", "to"}.
  virtual Json commit() = 0;
};

class Version;

// A version's regions, and its share of its device.
class Memory {
 public:
  virtual ~Memory() = default;

  // Whether the device has room for one more instance, if `other` is this version, or else for this one beside that.
  virtual Task<bool> has_room_beside(Version& other) = 0;
  // After a failed start: parks other workers, or gives true if the GPU has gone and it has moved to another.
  virtual Task<bool> find_room(bool may_park) = 0;
  // A replica has taken the memory that was made free for it, or has failed to.
  virtual void end_reservation() = 0;
  // Ends the reservation, and the copying that bring_back() has begun.
  virtual void cancel() = 0;

  // Whether a park ends the instances, as they would keep all their memory, and a snapshot can bring them back.
  virtual bool parks_to_snapshot() const { return false; }

  enum class Part : uint8_t { kReadOnly, kAll, kAllButCache };
  // Copies regions to the host. Nothing may be writing those that are copied.
  virtual Task<> save(Part part) = 0;
  // Drops the regions that have been saved, and gives their size.
  virtual Task<uint64_t> evict() = 0;
  // Makes room, and begins to bring the regions back. False if `keep_waiting`, told what is in the way, said no.
  virtual Task<bool> bring_back(std::function<bool(const std::string& holdup)> keep_waiting) = 0;
  virtual Json last_load() const = 0;  // {"bytes", "ms"}
  virtual Task<std::unique_ptr<Move>> plan_move(std::vector<std::string> devices, bool force) = 0;
};

// A worker's config together with the files that it read. Every instance, region and snapshot belongs to one version.
class Version {
 public:
  explicit Version(WorkerConfig initial) : config(std::move(initial)) {}
  Version(Version&&) = delete;
  virtual ~Version() = default;

  virtual Routes& routes() = 0;
  virtual Memory& memory() = 0;
  virtual Router& router() = 0;
  virtual std::string device() const = 0;

  WorkerConfig config;                   // with the number of replicas that is wanted
  std::vector<std::string> moved_to;     // the devices that take the place of the config's
  WallClock::time_point snapshots_from;  // it uses none that is older
  Instances instances;
  size_t requests = 0;  // that its router has
};

}  // namespace stoker
