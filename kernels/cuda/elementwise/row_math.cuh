#pragma once

#include "kernels/cuda/elementwise/elementwise.h"
#include "kernels/cuda/support/device_math.cuh"
#include "kernels/cuda/support/launch.cuh"

// What the small kernels share. Each has a row for each blockIdx.x.

namespace stoker::cuda {

// These kernels are short and use few resources, so the one after them may as well get ready at once.
__device__ inline void begin_kernel() {
  let_next_kernel_start();
  wait_for_earlier_kernels();
}

__device__ inline Pack gated(Pack gate, const Pack& up, Activation activation) {
  if (activation == Activation::kSilu) {
    for (int i = 0; i < kPackElements; ++i) gate[i] = swiglu(gate[i], up[i]);
    return gate;
  }
  for (int i = 0; i < kPackElements; ++i) {
    gate[i] = __fdividef(gate[i], 1 + __expf(-sigmoid_argument(Activation::kGeluTanh, gate[i]))) * up[i];
  }
  return gate;
}

// Eight values of the block's row of a matrix in at most kMost parts, without their scales.
template <int kMost = Parts::kMost>
__device__ __forceinline__ Pack sum_of(const Parts& parts, int width, int column) {
  uint4 loaded[kMost] = {};
#pragma unroll
  for (int part = 0; part < kMost; ++part) {
    const int64_t row = part * gridDim.x + blockIdx.x;
    if (part == 0 || part < parts.count)
      loaded[part] = *reinterpret_cast<const uint4*>(parts.values + row * width + column);
  }
  Pack sum = Pack::of(loaded[0]);
#pragma unroll
  for (int part = 1; part < kMost; ++part) sum += Pack::of(loaded[part]);
  return sum;
}

__device__ __forceinline__ void apply_scales(const Parts& parts, int column, Pack& sum) {
  if (parts.row_scales == nullptr) return;
  const float row_scale = parts.row_scales[blockIdx.x];
  const Pack scales = Pack::load(parts.column_scales + column);
  for (int i = 0; i < kPackElements; ++i) sum[i] *= row_scale * scales[i];
}

// For what a kernel will need that no kernel writes, while it waits for the one ahead.
__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

}  // namespace stoker::cuda
