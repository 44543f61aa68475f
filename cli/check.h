#pragma once

#include "cli/commands.h"
#include "config/config.h"

namespace stoker::cli {

// Says what each worker would run on this host, and what its routes would cost. It starts no worker and downloads
// nothing. After the report, throws a bad-input Error if a worker could not start.
void check(const Target& target, const Config& config);

}  // namespace stoker::cli
