#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ipc/worker_protocol.h"
#include "supervisor/async/wait.h"
#include "supervisor/process/exit_status.h"

namespace stoker {

struct Death {
  Instant noticed;
  bool planned = false;              // the supervisor had no more use for the instance
  bool was_serving = false;          // it was a replica, and took requests
  std::string cause;                 // empty if the exit status is all that is known
  std::optional<Fault::Kind> fault;  // if the instance raised it itself
  std::optional<ExitStatus> status;  // comes a little later
  size_t requests = 0;               // those that it had
};

// One running copy of a worker's program, as the controller sees it. ProcessInstance gives it real processes.
class Instance {
 public:
  enum class Role : uint8_t {
    kActive,
    kStandby,
    kParked,   // a spare that the driver has checkpointed
    kDonor,    // started only to be dumped
    kLoader,   // fills the regions and exits
    kResting,  // a replica of a parked worker
  };

  enum class State : uint8_t {
    kStarting,   // it runs, and an operation is working on it
    kSuspended,  // it is checkpointed, and an operation is working on it
    kReady,      // it runs in its role
    kParked,     // it is checkpointed, and waits in its role
    kDraining,   // it finishes its requests, and gets no more
    kEnding,     // its exit is expected
    kDying,      // its last messages are being read
    kDead,
    kExited,  // its exit status is known
    kGone,    // every process has been reaped
  };

  explicit Instance(Role initial_role) : role(initial_role) {}
  Instance(Instance&&) = delete;
  virtual ~Instance() = default;

  // From now on requests may be given to it.
  virtual void enlist() = 0;
  // Waits until the requests that it has are finished or handed over.
  virtual Task<> withdraw(Instant deadline) = 0;
  // Checkpoints a replica of a worker that is being parked. Throws an Error if that cannot be done.
  virtual Task<> rest() = 0;
  // Ends it in the way that its program expects, whatever requests it has.
  virtual Task<> end_gracefully() = 0;
  virtual void kill() = 0;
  virtual std::vector<std::string> last_lines() const = 0;

  State state() const { return state_; }
  // A state from kEnding on is never left for an earlier one.
  void set_state(State next);
  bool alive() const { return state_ < State::kDead; }
  bool in_place() const { return state_ == State::kReady || state_ == State::kParked; }
  bool suspended() const { return state_ == State::kSuspended || state_ == State::kParked; }
  bool leaving() const { return state_ == State::kDraining || state_ == State::kEnding; }
  // Waits for kExited or kGone. False if the deadline came first.
  Task<bool> until(State state, Instant deadline);

  pid_t pid() const { return pid_; }  // 0 until it has a process
  const Death& death() const { return death_; }
  std::string describe_death() const;  // "pid 12 was killed by SIGKILL"

  Role role;
  std::function<void()> on_change;  // called from anywhere, so it must destroy nothing

 protected:
  // The one way back from kEnding: a dump that was to end its processes has left them as they were.
  void return_to_suspended() { state_ = State::kSuspended; }

  pid_t pid_ = 0;
  Death death_;
  Condition changed_;

 private:
  State state_ = State::kStarting;
};

// As status shows it: a spare of any kind is a "standby".
std::string_view to_string(Instance::Role role);

}  // namespace stoker
