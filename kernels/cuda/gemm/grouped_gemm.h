#pragma once

#include <vector>

#include "kernels/cuda/gemm/projection.h"

namespace stoker::cuda {

// Those of the current GPU for a grouped shape, whose output must have a multiple of 8 columns.
std::vector<GroupedVariant> grouped_variants(const ProjectionShape& shape);

// Enqueues one kernel, which applies no norm. In FP8, `fp8_input` must be set. A row's bits do not depend on the other
// rows, nor on the order of an expert's members.
void grouped_gemm(const Projection& projection, GroupedVariant variant, cudaStream_t stream);

}  // namespace stoker::cuda
