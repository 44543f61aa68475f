#pragma once

#include <vector>

#include "config/config.h"

namespace stoker {

// Where the program is, or should be. Empty if a name without a slash is not on the PATH.
fs::path find_program(const CommandConfig& command);

// The files whose change makes a command's snapshot stale, beyond those that its processes map: `depends_on_files`,
// the program, the scripts among its arguments, and the Python modules that lie beside a script or, for `-m NAME` and
// `NAME:app`, in the working folder. It reads folders, so use in_thread().
std::vector<fs::path> program_files(const CommandConfig& command);

}  // namespace stoker
