#pragma once

#include "kernels/cuda/attention/fp8_mma.cuh"

// What decode does differently for pages of bf16 and of FP8.

namespace stoker::attention {

inline constexpr int kWarpTokens = 16;

// One warp's share of a page. Once the last page of a head has been used, the warp's result takes its place.
template <int kHeadDim, typename Element>
union WarpStage;

template <int kHeadDim>
union WarpStage<kHeadDim, Bf16> {
  struct {
    SwizzledRows<kHeadDim, kWarpTokens> keys;
    SwizzledRows<kHeadDim, kWarpTokens> values;
  } page;
  float result[kWarpRows][kHeadDim];

  // This lane's first and second pair of the 16 dimensions from `query` on.
  static __device__ __forceinline__ uint2 load_query(const Bf16* query) {
    const auto* pairs = reinterpret_cast<const uint32_t*>(query + thread_column());
    return {__ldcg(pairs), __ldcg(pairs + 4)};
  }

  __device__ __forceinline__ void store_result(const Accumulator<kHeadDim>& output, int rows) {
#pragma unroll
    for (int i = 0; i < output.kCount; i += 2) {
      const int row = thread_row(output.half_of(i));
      auto* to = reinterpret_cast<float2*>(at(row, thread_column() + output.column_of(i)));
      if (row < rows) *to = {output.values[i], output.values[i + 1]};
    }
  }

  __device__ __forceinline__ float4 load_result(int row, int quad) {
    return *reinterpret_cast<float4*>(at(row, 4 * quad));
  }

  __device__ __forceinline__ float* at(int row, int column) { return &result[row][column ^ (row % 4 * 8)]; }
};

template <int kHeadDim>
union WarpStage<kHeadDim, Fp8> {
  struct {
    Fp8Tokens<kHeadDim> keys;
    Fp8Tokens<kHeadDim> values;
  } page;
  uint2 result[kWarpRows][kHeadDim / 4];  // in half precision, to fit; a mean of FP8 values cannot overflow

  static __device__ __forceinline__ uint2 load_query(const Bf16* query) {
    const auto to_half = [](uint32_t pair) {
      return pack_half(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000));
    };
    const uint2 four = __ldcg(reinterpret_cast<const uint2*>(query + 2 * thread_column()));
    return {to_half(four.x), to_half(four.y)};
  }

  __device__ __forceinline__ void store_result(const Accumulator<kHeadDim>& output, int rows) {
#pragma unroll
    for (int i = 0; i < output.kCount / 4; ++i) {
      const int row = thread_row(i % 2);
      const float* from = &output.values[i / 2 * 8 + i % 2 * 2];
      if (row < rows)
        at(row, i / 2 * 4 + lane_index() % 4) = {pack_half(from[0], from[4]), pack_half(from[1], from[5])};
    }
  }

  __device__ __forceinline__ float4 load_result(int row, int quad) {
    const float2 low = unpack_half(at(row, quad).x);
    const float2 high = unpack_half(at(row, quad).y);
    return {low.x, low.y, high.x, high.y};
  }

  __device__ __forceinline__ uint2& at(int row, int quad) { return result[row][quad ^ (row % 4 * 4)]; }
};

}  // namespace stoker::attention
