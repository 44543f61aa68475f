#pragma once

#include <vector>

#include "kernels/cuda/gemm/projection.h"

namespace stoker::cuda {

// It needs Hopper, at most 128 rows, a multiple of 32 columns, and a multiple of 128 bytes in each row of weights.
bool medium_supports(const ProjectionShape& shape, MediumVariant variant);

// For each size of cluster, the variant that spreads this shape over the most SMs at once. None for very few rows.
std::vector<MediumVariant> medium_variants(const ProjectionShape& shape);

// Enqueues one kernel. It cannot apply the head norms of a RopeStore. In FP8, `fp8_input` must be set and there must be
// no norm.
void medium_gemm(const Projection& projection, MediumVariant variant, cudaStream_t stream);

}  // namespace stoker::cuda
