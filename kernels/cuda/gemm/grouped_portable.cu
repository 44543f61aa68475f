#include "kernels/cuda/gemm/grouped_kernel.cuh"

namespace stoker::cuda::grouped {
namespace {

// On mma.sync. The warps form a grid over the tile, with kRowWarps of them along its rows.
template <int kTileRows, int kTileColumns, int kRowWarps, int kRingStages>
struct WarpTile {
  static constexpr int kRows = kTileRows;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kStages = kRingStages;
  static constexpr int kRowGroups = kRows / kRowWarps / 8;
  static constexpr int kLineGroups = kColumns * kRowWarps / kWarps / 16;

  __device__ static int first_row() { return warp() % kRowWarps * kRowGroups * 8; }
  __device__ static int first_line(int group) { return (warp() / kRowWarps * kLineGroups + group) * 16; }
  __device__ static void publish() {}
  __device__ static void finish(float (& /*sums*/)[kLineGroups][kRowGroups][4]) {}

  template <bool kFp8>
  __device__ static void start(float (&sums)[kLineGroups][kRowGroups][4], uint32_t stage) {
#pragma unroll
    for (int piece = 0; piece < kLinePieces; piece += 4) {
      uint4 rows[kRowGroups];
#pragma unroll
      for (int r = 0; r < kRowGroups; ++r) {
        rows[r] = load_fragments(stage + (kColumns + first_row() + 8 * r) * kLineBytes +
                                 place_of(lane() % 8, piece + lane() / 8));
      }
#pragma unroll
      for (int c = 0; c < kLineGroups; ++c) {
        const uint32_t lines = stage + first_line(c) * kLineBytes;
        const uint4 first = load_fragments(lines + place_of(lane() % 16, piece + lane() / 16));
        const uint4 second = load_fragments(lines + place_of(lane() % 16, piece + 2 + lane() / 16));
#pragma unroll
        for (int r = 0; r < kRowGroups; ++r) skinny::multiply_add<kFp8>(sums[c][r], first, rows[r].x, rows[r].y);
#pragma unroll
        for (int r = 0; r < kRowGroups; ++r) skinny::multiply_add<kFp8>(sums[c][r], second, rows[r].z, rows[r].w);
      }
    }
  }
};

}  // namespace

// None needs more than the 99 KiB of shared memory that every GPU since Ampere has.
std::vector<Kernel> portable_kernels() {
  return {kKernel<WarpTile<16, 64, 1, 5>>, kKernel<WarpTile<32, 128, 1, 3>>, kKernel<WarpTile<64, 128, 2, 3>>};
}

}  // namespace stoker::cuda::grouped
