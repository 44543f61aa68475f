#pragma once

#include <sys/types.h>

#include <functional>

#include "config/config.h"
#include "supervisor/async/task.h"
#include "supervisor/runtimes/command/port.h"

namespace stoker {

struct WatchedEngine {
  const Port& port;
  const WorkerConfig& config;
  std::function<bool()> has_work;
  std::function<std::vector<pid_t>()> pids;
};

// Ends when the recognised engine behind a program's HTTP server has hung, which its /health does not show. Gives the
// evidence.
Task<std::string> until_hung(const WatchedEngine& engine);

}  // namespace stoker
