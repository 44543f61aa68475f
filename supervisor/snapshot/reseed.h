#pragma once

#include <sys/types.h>

#include <vector>

#include "supervisor/async/task.h"

namespace stoker {

// Has Stoker's preloaded library reseed the random generators of these restored processes, and waits until it has.
// Their GPU state must be back, since a thread that waits for the driver may hold Python's lock. Throws an Error if one
// of them takes too long.
Task<> reseed(std::vector<pid_t> pids);

}  // namespace stoker
