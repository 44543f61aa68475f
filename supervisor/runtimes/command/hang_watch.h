#pragma once

#include <functional>

#include "config/config.h"
#include "supervisor/async/task.h"
#include "supervisor/runtimes/command/port.h"

namespace stoker {

// Ends when the engine behind a program's HTTP server has hung, which a liveness path does not show. That is when it
// has work, its `progress_metrics` stand still for two stall_timeouts, and during the second a request of Stoker's own
// gets no answer. A busy engine moves its metrics, and one that only waits for a slow client answers the request.
Task<> until_hung(const Port& port, const WorkerConfig& config, std::function<bool()> has_work);

}  // namespace stoker
