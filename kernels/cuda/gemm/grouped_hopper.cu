#include <tuple>
#include <utility>

#include "kernels/cuda/gemm/grouped_kernel.cuh"
#include "kernels/cuda/gemm/hopper.cuh"

namespace stoker::cuda::grouped {
namespace {

using namespace hopper;

constexpr int kAtomLines = 64;

// For 16, 32, 64 and 96 rows.
template <bool kFp8>
using Atoms = std::conditional_t<
    kFp8,
    std::tuple<gmma::MMA_64x16x32_F32E4M3E4M3_SS_TN<>, gmma::MMA_64x32x32_F32E4M3E4M3_SS_TN<>,
               gmma::MMA_64x64x32_F32E4M3E4M3_SS_TN<>, gmma::MMA_64x96x32_F32E4M3E4M3_SS_TN<>>,
    std::tuple<gmma::MMA_64x16x16_F32BF16BF16_SS<kK, kK>, gmma::MMA_64x32x16_F32BF16BF16_SS<kK, kK>,
               gmma::MMA_64x64x16_F32BF16BF16_SS<kK, kK>, gmma::MMA_64x96x16_F32BF16BF16_SS<kK, kK>>>;

// The most of those that do not exceed `rows`.
constexpr int atom_rows(int rows) { return std::clamp(rows / 32 * 32, 16, 96); }

template <int kGroups>
__device__ __forceinline__ void pin(float (&sums)[kGroups][4], int first = 0, int end = kGroups) {
#pragma unroll
  for (int group = first; group < end; ++group) hopper::pin(sums[group]);
}

// Starts a batch: one step of kAtomLines lines of weights times kCount rows, into the sums from row kFirst on.
template <bool kFp8, int kCount, int kFirst, int kGroups>
__device__ __forceinline__ void start_products(float (&sums)[kGroups][4], gmma::ScaleOut keep, uint32_t weights,
                                               uint32_t rows) {
  pin(sums, kFirst / 8, (kFirst + kCount) / 8);
  cute::warpgroup_arrive();
#pragma unroll
  for (int byte = 0; byte < kLineBytes; byte += kSliceBytes) {
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      std::tuple_element_t<kCount / 32, Atoms<kFp8>>::fma(describe_lines(weights + byte), describe_lines(rows + byte),
                                                          sums[kFirst / 8 + kIndex / 4][kIndex % 4]...,
                                                          byte == 0 ? keep : gmma::ScaleOut::One);
    }(std::make_index_sequence<kCount / 2>());
  }
  cute::warpgroup_commit_batch();
}

// On wgmma, which reads both factors from the ring. The block is one warpgroup, so another block on its SM fills the
// pauses between its steps.
template <int kTileRows, int kRingStages>
struct WarpgroupTile {
  static constexpr int kRows = kTileRows;
  static constexpr int kColumns = 2 * kAtomLines;
  static constexpr int kStages = kRingStages;
  static constexpr int kRowGroups = kRows / 8;
  static constexpr int kLineGroups = kColumns / kAtomLines;

  __device__ static int first_row() { return 0; }
  __device__ static int first_line(int group) { return group * kAtomLines + warp() * 16; }
  __device__ static void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

  template <bool kFp8>
  __device__ __forceinline__ static void start(float (&sums)[kLineGroups][kRowGroups][4], uint32_t stage) {
    const uint32_t rows = stage + kColumns * kLineBytes;
    float step[kStepRows / 8][4];
#pragma unroll
    for (int c = 0; c < kLineGroups; ++c) {
      const uint32_t weights = stage + c * kAtomLines * kLineBytes;
      if constexpr (kFp8) {
        add_fp8_step<0>(sums[c], step, weights, rows);
      } else {
        start_step<0>(sums[c], weights, rows);
      }
    }
  }

  __device__ __forceinline__ static void finish(float (&sums)[kLineGroups][kRowGroups][4]) {
    cute::warpgroup_wait<0>();
#pragma unroll
    for (int c = 0; c < kLineGroups; ++c) pin(sums[c]);
  }

 private:
  static constexpr int kStepRows = kRows > 96 ? 32 : 96;  // for which the registers hold a second set of sums

  // The next two cover the rows from kFirst on, with the widest instructions that there is room for.
  template <int kFirst>
  __device__ __forceinline__ static void start_step(float (&sums)[kRowGroups][4], uint32_t weights, uint32_t rows) {
    constexpr int kCount = atom_rows(kRows - kFirst);
    start_products<false, kCount, kFirst>(sums, gmma::ScaleOut::One, weights, rows + kFirst * kLineBytes);
    if constexpr (kFirst + kCount < kRows) start_step<kFirst + kCount>(sums, weights, rows);
  }

  // In FP8 the tensor cores drop the low bits of a long sum, so they are given only one step of it at a time.
  template <int kFirst>
  __device__ __forceinline__ static void add_fp8_step(float (&sums)[kRowGroups][4], float (&step)[kStepRows / 8][4],
                                                      uint32_t weights, uint32_t rows) {
    constexpr int kCount = atom_rows(std::min(kRows - kFirst, kStepRows));
    start_products<true, kCount, 0>(step, gmma::ScaleOut::Zero, weights, rows + kFirst * kLineBytes);
    cute::warpgroup_wait<0>();
    pin(step, 0, kCount / 8);
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) sums[kFirst / 8 + i / 4][i % 4] += step[i / 4][i % 4];
    if constexpr (kFirst + kCount < kRows) add_fp8_step<kFirst + kCount>(sums, step, weights, rows);
  }
};

}  // namespace

std::vector<Kernel> hopper_kernels() {
  return {kKernel<WarpgroupTile<48, 3>>, kKernel<WarpgroupTile<96, 3>>, kKernel<WarpgroupTile<160, 3>>};
}

}  // namespace stoker::cuda::grouped
