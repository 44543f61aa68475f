#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/cuda/gemm/projection.h"

// Kernels for measuring and checking other kernels. Each call enqueues its work.

namespace stoker::cuda {

// The compute capability that the portable kernels were compiled for, in the version that the current GPU runs.
int loaded_generation();

// Uniform values with mean 0, which depend only on their index and the seed. Zeros would run faster than real data, and
// hide errors.
void fill_random(Bf16* values, size_t count, float deviation, cudaStream_t stream, uint32_t seed = 0);
void fill_random(Fp8* values, size_t count, float deviation, cudaStream_t stream);

// Reads `memory`, which is larger than the L2 cache, so that nothing else stays there.
void evict_cache(std::span<std::byte> memory, cudaStream_t stream);

// Recomputes a few thousand outputs, spread over all rows and columns, of a projection that has no norm and whose shape
// is a gemm_of(). Sets `*wrong` if one differs. The output must have held fill_random() values of deviation 1 and seed
// 0.
void spot_check(const Projection& projection, bool* wrong, cudaStream_t stream);

}  // namespace stoker::cuda
