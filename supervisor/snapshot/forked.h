#pragma once

#include <sys/types.h>

#include <vector>

namespace stoker {

// A child that was forked after CUDA began, such as a compile worker of PyTorch, has its parent's GPU descriptors and
// mappings. It cannot use them, the driver's checkpoint leaves them, and CRIU cannot dump them. This turns those
// descriptors into eventfds, and those mappings into addresses that cannot be accessed.
//
// `checkpointed` are those of `pids` that the driver has checkpointed. It blocks, and needs the right to trace. Throws
// an Error if a process has the GPU open for another reason.
void disarm_forked_children(const std::vector<pid_t>& pids, const std::vector<pid_t>& checkpointed);

}  // namespace stoker
