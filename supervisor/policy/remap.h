#pragma once

#include <string>
#include <vector>

#include "supervisor/driver/gpu.h"

// How a checkpointed process is moved to another GPU.

namespace stoker {

// The GPUs of a process, by their real UUIDs.
struct GpuView {
  std::string own;
  std::vector<std::string> seen;    // all that it can see, its own among them; empty if that is not known
  std::vector<std::string> hidden;  // the others that the kernel exposed to it
};

// The view of a new process on that host.
GpuView view_on(const GpuInventory& host, std::string own, std::vector<std::string> seen);

// The pairs that bring the process back on `target`, one of the host's GPUs. The driver wants one for each GPU that the
// kernel exposed to the process, seen or not, no two with the same target, and on the same host no target that it
// cannot see. None are needed if nothing moves. Throws an Error if those rules cannot be met.
std::vector<GpuPair> plan_remap(const GpuView& view, const GpuInventory& host, const Gpu& target);

GpuView remapped(GpuView view, const std::vector<GpuPair>& pairs);

}  // namespace stoker
