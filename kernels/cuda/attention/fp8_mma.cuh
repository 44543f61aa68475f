#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "kernels/common/fp8.h"
#include "kernels/cuda/attention/warp_mma.cuh"

// Decode's products with 16 tokens of an FP8 page. The page's values are widened to half precision in registers, which
// takes one instruction for two, so the queries and the weights are in half precision too.
//
// ldmatrix gives a lane four neighbouring bytes where it would give two bf16. So of each 16 dimensions, lane c of a
// quad has 4c to 4c + 3, both of the queries and of the output.

namespace stoker::attention {

template <int kHeadDim>
using Fp8Tokens = SwizzledRows<kHeadDim, 16, Fp8>;

__device__ __forceinline__ uint32_t pack_half(float low, float high) {
  const __half2_raw pair = __floats2half2_rn(low, high);
  return pair.x | uint32_t{pair.y} << 16;
}

__device__ __forceinline__ float2 unpack_half(uint32_t pair) {
  return __half22float2(*reinterpret_cast<const __half2*>(&pair));
}

// Of the lower two bytes.
__device__ __forceinline__ uint32_t widen_pair(uint32_t bytes) {
  const __half2_raw pair = __nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(bytes), __NV_E4M3);
  return pair.x | uint32_t{pair.y} << 16;
}

// Adds a 16 x 8 x 16 product to four sums.
__device__ __forceinline__ void multiply_add_half(float* to, const Operand& left, uint32_t upper, uint32_t lower) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(to[0]), "+f"(to[1]), "+f"(to[2]), "+f"(to[3])
      : "r"(left.pairs[0]), "r"(left.pairs[1]), "r"(left.pairs[2]), "r"(left.pairs[3]), "r"(widen_pair(upper)),
        "r"(widen_pair(lower)));
}

template <int kHeadDim, typename Query>
__device__ __forceinline__ void add_scores(Accumulator<16> (&scores)[1], Query query, Fp8Tokens<kHeadDim>& keys) {
  const int lane = lane_index();
#pragma unroll
  for (int first = 0; first < kHeadDim / 16; first += 2) {
    const Operand bytes = load_matrices(keys.at(lane % 16, first + lane / 16));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      multiply_add_half(&scores[0].values[i % 2 * 4], query(0, first + i / 2), bytes.pairs[i], bytes.pairs[i] >> 16);
    }
  }
}

template <int kHeadDim>
__device__ __forceinline__ void add_values(Accumulator<kHeadDim> (&output)[1], OnlineSoftmax<kHeadDim> (&softmax)[1],
                                           Accumulator<16> (&scores)[1], Fp8Tokens<kHeadDim>& values) {
  softmax[0].weigh(scores[0]);
  softmax[0].rescale(output[0]);
  Operand weights;
#pragma unroll
  for (int i = 0; i < 4; ++i) weights.pairs[i] = pack_half(scores[0].values[2 * i], scores[0].values[2 * i + 1]);
  const int lane = lane_index();
#pragma unroll
  for (int first = 0; first < kHeadDim / 16; first += 2) {
    // Each register has two dimensions of two tokens. The even dimensions make one product, and the odd another.
    const Operand bytes = load_transposed_matrices(values.at(lane % 16, first + lane / 16));
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      constexpr int kByDimension = 0x3120;
      const uint32_t upper = __byte_perm(bytes.pairs[2 * block], 0, kByDimension);
      const uint32_t lower = __byte_perm(bytes.pairs[2 * block + 1], 0, kByDimension);
      float* to = &output[0].values[8 * (first + block)];
      multiply_add_half(to, weights, upper, lower);
      multiply_add_half(to + 4, weights, upper >> 16, lower >> 16);
    }
  }
}

}  // namespace stoker::attention
