#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "config/config.h"
#include "supervisor/instance/gate.h"
#include "supervisor/instance/instance.h"

// All that is known of one worker, as a plain value. `status` shows it, and an exec carries over its `fields`.

namespace stoker {

// Where the worker's current version is.
enum class Phase : uint8_t {
  kStopped,
  kStarting,  // no replica has served yet
  kRunning,   // replicas serve, or those that have died are being replaced
  kDraining,  // new requests are held until those in progress have ended
  kParking,   // the replicas are being checkpointed, and the regions copied out
  kParked,    // it holds no memory of its device, and a request wakes it
  kWaking,
  kReplacing,  // it stands still while a rollout or a migration brings up its successor
  kStopping,
  kFailed,
};

// The command that is being carried out. There is one at a time.
enum class Activity : uint8_t { kNone, kRollingOut, kMigrating, kParking, kSnapshotting };

// What is made in the background while the worker serves.
enum class Upkeep : uint8_t { kStandby, kSnapshot, kParkedSpare };

struct Rollout {
  WorkerConfig config;
  bool replace = false;              // replace the replicas even if the version is the same
  bool cold = false;                 // make a new version that uses none of the older snapshots
  std::string snapshot;              // the id of the one to restore
  std::vector<std::string> devices;  // if there are any, make a new version on those
};

struct Command {
  enum class ParkCause : uint8_t { kCommand, kIdle, kRoom };

  Activity activity = Activity::kNone;
  Rollout rollout;
  std::vector<std::string> devices;  // to migrate to
  bool force = false;                // allows a migration to the devices that it is on
  ParkCause cause = ParkCause::kCommand;
  uint64_t id = 0;
  bool begun = false;
};

// Commands change only this part.
struct WantedState {
  bool running = false;
  int replicas = 1;
  std::optional<int> next_replicas;  // the number in the config that is being rolled out, if the file has changed it
  std::vector<Command> commands;     // oldest first
  int waiters = 0;                   // commands that are waiting for it to serve
  bool awake = false;                // it was taken off its device for a command that has not ended well
  bool frozen = false;               // an exec is near, so the worker begins no work of its own

  // The newest command of that kind, or null.
  const Command* pending(Activity activity) const {
    const auto found = std::find_if(commands.rbegin(), commands.rend(),
                                    [activity](const Command& each) { return each.activity == activity; });
    return found == commands.rend() ? nullptr : &*found;
  }
  static auto fields(auto& m) { return std::tie(m.running, m.replicas); }
};

// Taken from the instances, the gate and the operations before each decision.
struct ObservedState {
  std::map<Instance::Role, int> in_place;  // of the current version
  int outgoing = 0;                        // earlier versions, and failed new ones, that are still ending
  bool has_reference = false;              // an instance has set the tuning and the canary's answer for the others
  bool lacks_snapshot = false;
  bool can_checkpoint = false;
  bool shares_slabs = false;  // a standby has none of its own
  size_t waiting = 0;
  size_t inside = 0;
  Instant last_request;
  int recoveries = 0;  // this and the next two are operations under way
  bool upkeep = false;
  bool clearing = false;

  int count(Instance::Role role) const { return in_place.contains(role) ? in_place.at(role) : 0; }
  int serving() const { return count(Instance::Role::kActive); }
};

struct Failures {
  int in_a_row = 0;        // deaths, and failed starts while no replica served
  int beside_others = 0;   // failed starts since the last good one, while other replicas served
  int backing_off = 0;     // recoveries that are waiting for their next try
  bool exhausted = false;  // no further try is allowed
  std::string last;
  std::string details;    // JSON of the try that exhausted them
  uint64_t progress = 0;  // the router's, at the last death
  static auto fields(auto& m) { return std::tie(m.in_a_row, m.exhausted, m.last); }
};

struct UpkeepFailures {
  int in_a_row = 0;
  std::string last;
  Instant retry_at;
};

struct History {
  std::string last_recovery = "null";  // JSON, as is the next
  std::string last_park = "null";
  std::map<std::string, uint64_t> counts{{"deaths", 0}, {"parks", 0}, {"wakes", 0}, {"migrations", 0}};
  std::map<Route, uint64_t> recoveries;
  std::map<Route, std::map<std::string, Duration>> recovery_time;  // summed, by phase
  Instant promoted_at;
  Instant park_tried_at;
  Duration park_time{};  // the last one's, less what was done while it served
  Duration wake_time{};
  static auto fields(auto& m) {
    return std::tie(m.last_recovery, m.last_park, m.promoted_at, m.park_time, m.wake_time);
  }
};

struct ServiceState {
  Phase phase = Phase::kStopped;
  Activity activity = Activity::kNone;
  WantedState wanted;
  ObservedState seen;
  Failures failures;
  std::map<Upkeep, UpkeepFailures> upkeep_failures;
  std::string holdup;  // why a wake has no room yet
  History history;
  static auto fields(auto& m) { return std::tie(m.phase, m.wanted, m.failures, m.history); }
};

// The phase as users see it, in `status`, /health and /metrics.
enum class WorkerState : uint8_t {
  kStopped,
  kStarting,
  kReady,
  kRecovering,
  kBackoff,
  kFailed,
  kStopping,
  kParking,
  kParked,
  kWaking,
};
inline constexpr int kWorkerStates = 10;

WorkerState shown_state(const ServiceState& state);
// Whether it is parked, or on its way there or back.
bool in_parking(WorkerState state);
std::string_view to_string(WorkerState state);

// Throws a std::logic_error if the next phase cannot follow the present one.
void enter(ServiceState& state, Phase next);
Admission admission(const ServiceState& state);

// The controller's next step.
struct Step {
  enum class Kind : uint8_t {
    kWait,
    kStart,
    kStop,
    kGiveUp,
    kEnter,  // the phase that a command has left behind is undone
    kBeginCommand,
    kCancelCommand,
    kWake,
    kRecover,
    kDismiss,
    kUpkeep,
    kParkIdle,
  };

  Kind kind = Kind::kWait;
  Instant until = kNever;  // each of these is for one kind, in the order above
  Phase phase{};
  size_t command = 0;
  Instance::Role role{};
  Upkeep upkeep{};
};

Step decide(const ServiceState& state, const WorkerConfig& config, Instant now);

}  // namespace stoker
