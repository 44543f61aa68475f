#pragma once

#include <vector>

#include "kernels/cuda/gemm/projection.h"

namespace stoker::cuda {

// Those of the current GPU. Each runs any grouped shape whose output has a multiple of 8 columns.
std::vector<GroupedVariant> grouped_variants();

// Enqueues one kernel, which applies no norm. In FP8, `fp8_input` must be set. A row's bits do not depend on the other
// rows, nor on the order of an expert's members.
void grouped_gemm(const Projection& projection, GroupedVariant variant, cudaStream_t stream);

}  // namespace stoker::cuda
