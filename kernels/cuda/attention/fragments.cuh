#pragma once

#include <cuda_bf16.h>

#include <cmath>
#include <cstdint>

#include "kernels/cuda/support/device_math.cuh"

// A warp's 16 rows of a matrix, in registers. mma.sync and wgmma lay them out alike, so all the kernels share this.

namespace stoker::attention {

inline constexpr int kWarpThreads = 32;
inline constexpr int kWarpRows = 16;
inline constexpr unsigned kAllLanes = 0xffffffff;
// Stands for the largest of no scores. It is finite so that subtracting it from a masked score does not give NaN.
inline constexpr float kNoScore = -1e30F;

using cuda::fast_exp2;
using cuda::lane_index;

// Read through a shuffle, which tells the compiler that the lanes agree on it.
__device__ __forceinline__ int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpThreads, 0); }

__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&pair);
}

// A thread holds parts of two rows, its "halves", and shares them with the three other lanes of its quad.
__device__ __forceinline__ int thread_row(int half) { return lane_index() / 4 + 8 * half; }
__device__ __forceinline__ int thread_column() { return 2 * (lane_index() % 4); }

// values[i] is at row thread_row(half_of(i)) and column thread_column() + column_of(i).
template <int kColumns>
struct Accumulator {
  static constexpr int kCount = kColumns / 2;
  static constexpr int half_of(int i) { return i / 2 % 2; }
  static constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

  float values[kCount];

  __device__ __forceinline__ void scale_rows(const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] *= factors[half_of(i)];
  }

  // Masks each row's columns after its `last_visible`. They may hold NaN.
  __device__ __forceinline__ void mask_after(const int (&last_visible)[2]) {
    const int limits[2] = {last_visible[0] - thread_column(), last_visible[1] - thread_column()};
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = column_of(i) > limits[half_of(i)] ? -INFINITY : values[i];
  }

  __device__ __forceinline__ void mask_before(const int (&first_visible)[2]) {
    const int limits[2] = {first_visible[0] - thread_column(), first_visible[1] - thread_column()};
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = column_of(i) < limits[half_of(i)] ? -INFINITY : values[i];
  }
};

// The left operand of one product of depth 16, as pairs of bf16.
struct Operand {
  uint32_t pairs[4];
};

template <int kColumns>
struct Operands {
  Operand steps[kColumns / 16];

  __device__ __forceinline__ void round_from(const Accumulator<kColumns>& from) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      steps[i / 4].pairs[i % 4] = pack_bf16(from.values[2 * i], from.values[2 * i + 1]);
    }
  }
};

// The softmax of rows whose scores arrive a block at a time. It works in base 2.
template <int kHeadDim>
class OnlineSoftmax {
 public:
  // Turns the next block of scores into weights. Call rescale() before adding their values to the output.
  template <int kColumns>
  __device__ __forceinline__ void weigh(Accumulator<kColumns>& scores) {
    float largest[2] = {scores.values[0], scores.values[2]};
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) {
      largest[scores.half_of(i)] = fmaxf(largest[scores.half_of(i)], scores.values[i]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) raise_offset(half, quad_max(largest[half]) * kScale);
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) {
      scores.values[i] = fast_exp2(fmaf(scores.values[i], kScale, -offsets_[scores.half_of(i)]));
      sums_[scores.half_of(i)] += scores.values[i];
    }
  }

  __device__ __forceinline__ void rescale(Accumulator<kHeadDim>& output) const {
    if (__any_sync(kAllLanes, factors_[0] != 1 || factors_[1] != 1)) output.scale_rows(factors_);
  }

  // Divides the output by the sum of its weights. A row that saw no score stays zero.
  __device__ __forceinline__ void normalize(Accumulator<kHeadDim>& output) const {
    const float sums[2] = {quad_sum(sums_[0]), quad_sum(sums_[1])};
    output.scale_rows({sums[0] == 0 ? 0 : __fdividef(1, sums[0]), sums[1] == 0 ? 0 : __fdividef(1, sums[1])});
  }

  // The logarithm of a row's softmax denominator. The whole warp calls it.
  __device__ __forceinline__ float log_sum(int half) const { return offsets_[half] + __log2f(quad_sum(sums_[half])); }

 private:
  static_assert(kHeadDim == 64 || kHeadDim == 128 || kHeadDim == 256);
  static constexpr float kScale = M_LOG2E * (kHeadDim == 128 ? M_SQRT2 / 16 : (kHeadDim == 64 ? 0.125 : 0.0625));
  // The offset only has to prevent overflow, so it may trail the largest score by this much. After a row's first
  // block it then seldom moves, and rescale() seldom has work.
  static constexpr float kSlack = 8;

  static __device__ __forceinline__ float quad_max(float value) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
    return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
  }

  static __device__ __forceinline__ float quad_sum(float value) {
    value += __shfl_xor_sync(kAllLanes, value, 1);
    return value + __shfl_xor_sync(kAllLanes, value, 2);
  }

  __device__ __forceinline__ void raise_offset(int half, float largest) {
    const float offset = largest > offsets_[half] + kSlack ? largest : offsets_[half];
    factors_[half] = fast_exp2(offsets_[half] - offset);
    sums_[half] *= factors_[half];
    offsets_[half] = offset;
  }

  float offsets_[2] = {kNoScore, kNoScore};
  float sums_[2] = {0, 0};  // of this thread's columns
  float factors_[2] = {1, 1};
};

}  // namespace stoker::attention
