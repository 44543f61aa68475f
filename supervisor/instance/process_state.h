#pragma once

#include <sys/types.h>

// What /proc says of a process at this moment.

namespace stoker {

bool stopped_by_signal(pid_t pid);

// True from the moment that SIGKILL is sent. A GPU process keeps its sockets open for tens of milliseconds after that.
bool being_killed(pid_t pid);

// Whether it has gone, or is exiting by a signal or with an error. That shows before its sockets close.
bool is_dying(pid_t pid);

// Whether that signal is ending it. False once it has been reaped.
bool is_ending_by(pid_t pid, int signal);

}  // namespace stoker
