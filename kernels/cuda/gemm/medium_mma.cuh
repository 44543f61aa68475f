#pragma once

#include <tuple>
#include <utility>

#include "kernels/cuda/gemm/hopper.cuh"
#include "kernels/cuda/gemm/medium_job.h"

namespace stoker::cuda::medium {

using namespace hopper;

static_assert(kStepBytes == kSwizzleBytes);
inline constexpr int kSlices = kStepBytes / kSliceBytes;

// A warp's 16 rows of the input, for one step.
struct Fragments {
  uint4 slices[kSlices];
};

// A warpgroup's 64 rows of products, of which each thread holds two: lane / 4 of its warp's 16, and the eighth after.
template <int kUnits, bool kFp8>
class Sums {
 public:
  static constexpr int kOctets = kUnits * kUnitColumns / 8;

  __device__ __forceinline__ Sums() { pin(values_); }

  // Begins to add `input` times the weights at that address in shared memory. Neither may change until it has ended.
  __device__ __forceinline__ void start(Fragments& input, uint32_t weights) {
    pin_input(input);
    cute::warpgroup_arrive();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) start_units<0>(input.slices[slice], weights + slice * kSliceBytes);
    cute::warpgroup_commit_batch();
  }

  // Waits for all products but the last. `input` is that of the one before it.
  __device__ __forceinline__ void wait_for_previous(Fragments& input) {
    cute::warpgroup_wait<1>();
    pin_input(input);
  }

  __device__ __forceinline__ void finish() {
    cute::warpgroup_wait<0>();
    pin(values_);
  }

  // Of the thread's first or second row, the columns 2 * (lane % 4) and the next, among the eight of `octet`.
  __device__ __forceinline__ float2 at(int row, int octet) const {
    return {values_[4 * octet + 2 * row], values_[4 * octet + 2 * row + 1]};
  }

 private:
  static constexpr int kUnitValues = kUnitColumns / 2;
  // For 1 to 4 units.
  using Atoms = std::conditional_t<
      kFp8,
      std::tuple<gmma::MMA_64x32x32_F32E4M3E4M3_RS_TN<>, gmma::MMA_64x64x32_F32E4M3E4M3_RS_TN<>,
                 gmma::MMA_64x96x32_F32E4M3E4M3_RS_TN<>, gmma::MMA_64x128x32_F32E4M3E4M3_RS_TN<>>,
      std::tuple<gmma::MMA_64x32x16_F32BF16BF16_RS<kK, kK>, gmma::MMA_64x64x16_F32BF16BF16_RS<kK, kK>,
                 gmma::MMA_64x96x16_F32BF16BF16_RS<kK, kK>, gmma::MMA_64x128x16_F32BF16BF16_RS<kK, kK>>>;

  // More than four units take two instructions of about equal width, as a narrow one is slow.
  template <int kFirst>
  __device__ __forceinline__ void start_units(const uint4& input, uint32_t weights) {
    constexpr int kCount = kFirst == 0 && kUnits > 4 ? kUnits / 2 : kUnits - kFirst;
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      std::tuple_element_t<kCount - 1, Atoms>::fma(input.x, input.y, input.z, input.w,
                                                   describe_lines(weights + kFirst * kUnitBytes),
                                                   values_[kFirst * kUnitValues + kIndex]...);
    }(std::make_index_sequence<kCount * kUnitValues>());
    if constexpr (kFirst + kCount < kUnits) start_units<kFirst + kCount>(input, weights);
  }

  // As pin() does for sums.
  static __device__ __forceinline__ void pin_input(Fragments& input) {
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      uint4& slice = input.slices[i];
      asm volatile("" : "+r"(slice.x), "+r"(slice.y), "+r"(slice.z), "+r"(slice.w));
    }
  }

  float values_[kUnits * kUnitValues] = {};
};

}  // namespace stoker::cuda::medium
