#pragma once

#include <vector>

#include "kernels/cuda/gemm/projection.h"

namespace stoker::cuda {

// The most that the parts of a split product hold together.
inline constexpr int kLargePartValues = 66 * 256 * 256;

// It needs Hopper, an output in bf16 with a multiple of 8 columns, and more than 128 rows. Otherwise there are none.
std::vector<LargeVariant> large_variants(const ProjectionShape& shape);

// Enqueues one kernel. There must be no norm, and the finish may not be kRope. In FP8, `fp8_input` must be set. With
// splits the finish must be kStore, and the output gets that many Parts.
void large_gemm(const Projection& projection, LargeVariant variant, cudaStream_t stream);

}  // namespace stoker::cuda
