#pragma once

#include <memory>

#include "kernels/cuda/support/sm_share.h"
#include "worker/backends/backend.h"

namespace stoker::cuda {

// make_cuda_backend(), with all its work on the share's SMs.
std::unique_ptr<Backend> make_lane(std::unique_ptr<SmShare> share, const Architecture& architecture,
                                   const BackendLimits& limits);

}  // namespace stoker::cuda
