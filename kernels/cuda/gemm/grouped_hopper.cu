#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <tuple>
#include <utility>

#include "kernels/cuda/gemm/grouped_kernel.cuh"
#include "kernels/cuda/gemm/medium_mma.cuh"

namespace stoker::cuda::grouped {
namespace {

namespace gmma = cute::SM90::GMMA;

constexpr auto kK = gmma::Major::K;
constexpr int kAtomLines = 64;

// For 16, 32, 64 and 96 rows.
template <bool kFp8>
using Atoms = std::conditional_t<
    kFp8,
    std::tuple<gmma::MMA_64x16x32_F32E4M3E4M3_SS_TN<>, gmma::MMA_64x32x32_F32E4M3E4M3_SS_TN<>,
               gmma::MMA_64x64x32_F32E4M3E4M3_SS_TN<>, gmma::MMA_64x96x32_F32E4M3E4M3_SS_TN<>>,
    std::tuple<gmma::MMA_64x16x16_F32BF16BF16_SS<kK, kK>, gmma::MMA_64x32x16_F32BF16BF16_SS<kK, kK>,
               gmma::MMA_64x64x16_F32BF16BF16_SS<kK, kK>, gmma::MMA_64x96x16_F32BF16BF16_SS<kK, kK>>>;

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
    pin(sums);
    cute::warpgroup_arrive();
#pragma unroll
    for (int byte = 0; byte < kLineBytes; byte += medium::kSliceBytes) {
#pragma unroll
      for (int c = 0; c < kLineGroups; ++c) {
        start_rows<kFp8, 0>(sums[c], stage + c * kAtomLines * kLineBytes + byte, stage + kColumns * kLineBytes + byte);
      }
    }
    cute::warpgroup_commit_batch();
  }

  __device__ __forceinline__ static void finish(float (&sums)[kLineGroups][kRowGroups][4]) {
    cute::warpgroup_wait<0>();
    pin(sums);
  }

 private:
  // Covers the rows from kFirst on with the widest instructions that fit.
  template <bool kFp8, int kFirst>
  __device__ __forceinline__ static void start_rows(float (&sums)[kRowGroups][4], uint32_t weights, uint32_t rows) {
    constexpr int kAtom = std::min((kRows - kFirst) / 32, 3);
    constexpr int kCount = std::max(32 * kAtom, 16);
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      std::tuple_element_t<kAtom, Atoms<kFp8>>::fma(medium::describe_lines(weights),
                                                    medium::describe_lines(rows + kFirst * kLineBytes),
                                                    sums[kFirst / 8 + kIndex / 4][kIndex % 4]...);
    }(std::make_index_sequence<kCount / 2>());
    if constexpr (kFirst + kCount < kRows) start_rows<kFp8, kFirst + kCount>(sums, weights, rows);
  }

  // Keeps the compiler from moving uses of the registers across the start or the end of a batch.
  __device__ __forceinline__ static void pin(float (&sums)[kLineGroups][kRowGroups][4]) {
#pragma unroll
    for (int i = 0; i < kLineGroups * kRowGroups * 4; ++i) {
      cute::warpgroup_fence_operand(sums[i / (4 * kRowGroups)][i / 4 % kRowGroups][i % 4]);
    }
  }
};

}  // namespace

std::vector<Kernel> hopper_kernels() {
  return {kKernel<WarpgroupTile<48, 3>>, kKernel<WarpgroupTile<96, 3>>, kKernel<WarpgroupTile<160, 3>>};
}

}  // namespace stoker::cuda::grouped
