#pragma once

#include "config/config.h"
#include "supervisor/records/state_folder.h"

namespace stoker {

// Runs a supervisor until it is told to shut down. Throws an Error if it cannot begin or, for a config that came from
// no file, if its worker cannot start.
void run_supervisor(Config config, const StateFolder& state);
void run_supervisor(const fs::path& config_file, const StateFolder& state);

}  // namespace stoker
