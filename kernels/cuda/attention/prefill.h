#pragma once

#include "kernels/cuda/attention/params.h"

namespace stoker::attention {

// Flash attention on mma.sync, for sm_80 and later.
void portable_prefill(const Params& params, cudaStream_t stream);

}  // namespace stoker::attention
