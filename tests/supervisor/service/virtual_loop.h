#pragma once

#include <functional>

#include "base/clock.h"

// virtual_loop.cpp takes the place of libuv's loop and of the steady clock. Time passes only when no task can run.

namespace stoker {

// Runs the current EventLoop for that long, or until nothing is left to run. `between` is called after each callback,
// that is, whenever a task has reached its next wait.
void run_virtually(Duration limit, const std::function<void()>& between);

}  // namespace stoker
