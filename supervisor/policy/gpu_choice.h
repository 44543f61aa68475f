#pragma once

#include <vector>

#include "supervisor/driver/gpu.h"

// Which GPUs a worker gets if its config leaves that open.

namespace stoker {

struct GpuOffer {
  Gpu gpu;
  uint64_t free_bytes = 0;
  size_t claims = 0;  // the workers that were placed there, and have yet to take their memory
};

// The `count` GPUs of one type where a newcomer's share of the free memory is largest, in the host's order. None if no
// type has that many. Among GPUs that are about as good, the choice begins at the index `turn`, so that workers which
// start together on an idle host get the same ones every time.
std::vector<Gpu> choose_gpus(std::vector<GpuOffer> offers, size_t count, size_t turn);

}  // namespace stoker
