#pragma once

#include "config/config.h"
#include "config/keys.h"

namespace stoker {

Names command_key_names();

// Reads a command worker's own keys from its table, and merges its preset in.
void read_command(const Setting& table, WorkerConfig& worker);

}  // namespace stoker
