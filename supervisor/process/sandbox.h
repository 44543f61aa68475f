#pragma once

#include <sys/types.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/fd.h"
#include "base/json_fwd.h"
#include "supervisor/async/task.h"
#include "supervisor/process/access.h"
#include "supervisor/process/account.h"
#include "supervisor/process/exit_status.h"
#include "supervisor/process/launch.h"
#include "supervisor/process/relay.h"

namespace stoker {

// One instance's process tree, under stoker-init. The tree ends when its main process does, when this object goes, and
// when the supervisor dies. It has a session of its own, so a terminal's signals do not reach it.
// An init that has been stopped is continued, and one that still does not answer is killed.
//
// It belongs to the loop's thread, and must outlive the tasks that it returns.
class Sandbox {
 public:
  // Throws a bad-input Error if the program, the working folder or the user is missing or cannot be used.
  static Task<std::unique_ptr<Sandbox>> start(Launch launch);

  // Kills the tree. It is reaped in the background.
  ~Sandbox();

  // Pids are as the supervisor sees them.
  pid_t pid() const;
  std::vector<pid_t> pids() const;  // every living process but the init, parents first

  // Each can be taken once.
  UniqueFd take_channel(int index);
  UniqueFd take_output();  // one pipe for standard output and standard error

  void signal(int number);  // to the main process; nothing happens if it has ended
  void kill();              // the whole tree

  // Every path that the processes of a `watched` launch have used so far. Throws a bad-input Error if some may have
  // been missed.
  Task<std::vector<Access>> accesses();
  void stop_watching();

  // Waits for the main process to end. Any number of tasks may wait, here and in gone().
  Task<ExitStatus> exited();
  // Waits until every process has been reaped, so that none of their GPU kernels can still write.
  Task<> gone();

  // For an exec of this process. `keep` notes a descriptor that must be inherited, and gives the number to record. The
  // sandbox is left as it was, and the loop must not turn before the exec, or a death's status may be lost. Throws an
  // Error unless the main process is running, and no tool is.
  Json save(const std::function<int(int fd)>& keep) const;
  // After the exec; it has no channel or output to be taken. A death meanwhile is reported like any other.
  static std::unique_ptr<Sandbox> inherit(const Json& saved, const std::function<UniqueFd(int)>& take);
  // Then, before any new child is started: reaps the other children from before the exec, as each ends.
  static void reap_all_but(const std::vector<const Sandbox*>& inherited);

  // The rest is for those who put processes into a sandbox, or take them out, by other means than start().

  // A sandbox with no process yet. The program, environment, folder and user in `surroundings` are not used.
  static Task<std::unique_ptr<Sandbox>> create(Launch surroundings);
  // The channels' other ends, and then the output pipe's. They can be taken once.
  std::vector<UniqueFd> take_inner_ends();
  // Starts the main process with `fds` as its descriptors 0, 1, 2 and up. An empty one stands for /dev/null.
  Task<> start_main(Launch launch, std::vector<UniqueFd> fds);
  // Inside the sandbox, shows `source` in the place of `target`. A failure comes out at the next wait.
  void mount(const fs::path& source, const fs::path& target);
  // Likewise for a file that the sandbox's programs can do without; see offer_file().
  void offer(const fs::path& source, const fs::path& target);
  // Has the init answer the calls that hold_calls() holds, and tells it of the listeners that others may look for.
  void redirect(std::vector<UniqueFd> calls, std::vector<MovedListener> moved);
  // From now on those others reach this copy, unless another has the address.
  void relay_old_addresses();
  // The init, whose sockets those are.
  pid_t init_pid() const;
  // Makes the process that has this pid inside the sandbox the main one.
  Task<> adopt(pid_t inner_pid);

  // Starts a program beside the main process, one at a time. While it runs, the main process's end ends nothing else.
  // It has this process's capabilities, also as another `user`.
  void start_tool(std::vector<std::string> argv, std::vector<UniqueFd> fds,
                  const std::optional<Credentials>& user = {});
  // Nothing if the deadline came first.
  Task<std::optional<ExitStatus>> tool_exited(Instant deadline);

  const Wiring& wiring() const;
  WallClock::time_point created() const;
  // A descriptor of the private /dev/shm, which stays usable after the processes have gone. Empty unless isolated.
  UniqueFd shared_memory() const;

 private:
  struct State;

  explicit Sandbox(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace stoker
