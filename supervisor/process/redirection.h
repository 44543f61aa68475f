#pragma once

#include <sys/types.h>

#include "base/fd.h"

// Hides from a copy that its restore has moved some of its listeners, and has mounted its temporary folders. A seccomp
// filter holds the calls that would show it, and the init makes them in the caller's stead. The preloaded library
// spares most programs that wait; static programs and Go bypass the library.

namespace stoker {

struct CallsToHold {
  bool connect = false;
  bool unlink = false;  // for the paths of Unix sockets
  bool rename = false;  // for temporary folders
};

// For the supervisor. Installs the filter in a process that CRIU is holding, and returns the descriptor that its calls
// and its future children's arrive on. It blocks.
UniqueFd hold_calls(pid_t pid, CallsToHold which);

// For the init.
void redirect_calls(UniqueFd calls);

}  // namespace stoker
