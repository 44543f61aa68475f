#pragma once

#include <string>
#include <vector>

#include "supervisor/driver/gpu.h"

// How a checkpointed process is moved to other GPUs.

namespace stoker {

// The GPUs of a process, by their real UUIDs.
struct GpuView {
  std::vector<std::string> own;     // in the order of its worker's devices
  std::vector<std::string> seen;    // all that it can see, its own among them; empty if that is not known
  std::vector<std::string> hidden;  // the others that the kernel exposed to it
};

// The view of a new process on that host.
GpuView view_on(const GpuInventory& host, std::vector<std::string> own, std::vector<std::string> seen);

// The pairs that bring the process back on `targets`, the host's GPUs that take the places of its own. The driver wants
// one for each GPU that the kernel exposed to the process, seen or not, no two with the same target, and on the same
// host no target that it cannot see. None are needed if nothing moves. Throws an Error if those rules cannot be met.
std::vector<GpuPair> plan_remap(const GpuView& view, const GpuInventory& host, const std::vector<Gpu>& targets);

GpuView remapped(GpuView view, const std::vector<GpuPair>& pairs);

}  // namespace stoker
