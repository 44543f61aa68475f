#pragma once

#include <vector>

#include "config/config.h"
#include "supervisor/snapshot/inputs.h"

// What a command's config and Stoker's environment say of the command's inputs. The rest is found by watching it.

namespace stoker {

// Without privileges, watching a command takes away its right to gain any. So it is then watched only if it has spares.
bool is_watched(const WorkerConfig& worker);

// Where the program is, or should be. Empty if a name without a slash is not on the PATH.
fs::path find_program(const CommandConfig& command);

// The files that `depends_on_files` names, also through their folders. It reads those, so use in_thread().
std::vector<fs::path> program_files(const CommandConfig& command);

// Nothing in `own_folders`, which are Stoker's, is an input. It resolves links, so use in_thread().
InputRules input_rules(const CommandConfig& command, const std::vector<fs::path>& own_folders);

// The hash of each variable that the program inherits, apart from those that differ on every run.
Identity inherited_variables(const CommandConfig& command);

}  // namespace stoker
