#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/fd.h"
#include "supervisor/process/access.h"

// How stoker-init learns which paths a program uses. A seccomp filter holds each system call that names a path until a
// thread of the init has noted it. So every process is covered, in any language, linked statically or not.

namespace stoker {

// Installs the filter in this process and all its future children, and returns the descriptor that their calls arrive
// on. A filter cannot be removed, so a dump takes it out of the image. Throws an Error if the host does not allow it.
UniqueFd report_accesses();

class AccessWatcher {
 public:
  AccessWatcher();

  // Answers the calls, on a thread that lasts as long as any process has the filter. `preloaded` says that the program
  // has Stoker's library, which leaves notes of most calls and so spares them the wait.
  void start(UniqueFd calls, bool preloaded);
  // From now on calls are only let through, and accesses() fails with this reason.
  void give_up(const std::string& reason);

  // Throws an Error if some may have been missed.
  std::vector<Access> accesses() const;

 private:
  struct State;

  std::shared_ptr<State> state_;
};

}  // namespace stoker
