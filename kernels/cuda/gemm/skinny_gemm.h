#pragma once

#include <vector>

#include "kernels/cuda/gemm/projection.h"

namespace stoker::cuda {

inline constexpr int kMaxSkinnyRows = 16;

// Those that can run this shape on the current GPU: none for more than kMaxSkinnyRows rows.
std::vector<SkinnyVariant> skinny_variants(const ProjectionShape& shape);

// Whether the kernel can quantise this projection's input itself.
bool skinny_prepares_input(const Projection& projection);

// Enqueues one kernel, whose speed is that of reading the weights. It cannot apply the head norms of a RopeStore.
// In FP8, unless skinny_prepares_input(), `fp8_input` must be set and there must be no norm.
void skinny_gemm(const Projection& projection, SkinnyVariant variant, cudaStream_t stream);

}  // namespace stoker::cuda
