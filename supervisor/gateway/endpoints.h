#pragma once

#include "supervisor/gateway/worker_finder.h"

// The answers that Stoker gives from what it knows of the workers, without waking any.

namespace stoker {

// For a request that is_health_check().
void answer_health(const Workers& workers, bool shutting_down, Exchange& exchange);

// Lists the workers' names, or describes the one that is `wanted` if that is not empty.
void answer_models(const Workers& workers, const Config& config, WallClock::time_point created,
                   const std::string& wanted, Exchange& exchange);

}  // namespace stoker
