#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "kernels/cuda/gemm/projection.h"

namespace stoker::cuda::grouped {

struct Kernel {
  GroupedVariant variant;
  void (*launch)(const Projection& projection, cudaStream_t stream) = nullptr;
};

std::vector<Kernel> portable_kernels();

// For sm_90 alone. Defined only in a build with CUTLASS.
std::vector<Kernel> hopper_kernels();

// For bf16 on sm_90 alone. Defined only in a build with a compiler for CUDA Tile C++.
Kernel tile_kernel();

}  // namespace stoker::cuda::grouped
