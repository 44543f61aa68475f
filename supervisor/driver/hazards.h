#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "supervisor/async/task.h"

namespace stoker {

// Looks in /proc for what would hang a checkpoint, or let it succeed and every restore fail: a live NCCL communicator,
// managed memory, MIG or MPS. Gives one line that names the first such process and the cause.
// An empty answer proves nothing, for imported IPC memory leaves no trace there: only a restore does.
//
// Pass the whole tree, and call it before Driver::cuda_processes(), which NCCL can hang.
// With `ranks`, the preloaded library detaches what the processes share.
Task<std::string> find_checkpoint_hazard(std::vector<pid_t> pids, bool ranks = false);

}  // namespace stoker
