#pragma once

// How the skinny GEMM's weights get from memory to the tensor cores. Addresses in shared memory are plain numbers.
//
// A *line* is what a warp takes of one row in one step. A *stage* of a warp's ring has a line of each row of the tile,
// and then any that the input adds.

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/gemm/projection.h"
#include "kernels/cuda/support/device_math.cuh"

namespace stoker::cuda::skinny {

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kTilePairs = 8;
inline constexpr int kTileRows = 2 * kTilePairs;
inline constexpr int kPieceBytes = sizeof(uint4);
inline constexpr int kLinePieces = 16;
inline constexpr int kLineBytes = kLinePieces * kPieceBytes;
inline constexpr int kStepBytes = kWarps * kLineBytes;
inline constexpr int kLinesPerCopy = kWarpSize / kLinePieces;
inline constexpr int kBankPieces = 8;  // those that shared memory serves at once
inline constexpr int kMinStages = 2;
inline constexpr int kMaxStages = 6;

struct Job : Projection {
  const std::byte* weight_bytes;
  uint32_t row_bytes;  // of the weights
  int stages;
  int pair_distance;  // between the two weight rows of a pair

  __device__ int first_column(int pair) const { return pair / pair_distance * pair_distance + pair; }
};

__device__ inline uint32_t lane() { return threadIdx.x % kWarpSize; }
__device__ inline uint32_t warp() { return threadIdx.x / kWarpSize; }

// The pieces of a line are permuted, so that the same piece of eight lines meets no bank conflict. The shuffle changes
// nothing, but keeps the compiler from working the offset out again in every step. The whole warp calls it.
__device__ inline uint32_t piece_offset(uint32_t line, uint32_t piece) {
  return __shfl_sync(~0U, line * kLineBytes + (piece ^ line % kBankPieces) * kPieceBytes, lane());
}

// The address `lines` and `pieces` further on. Neither sum may carry: each is a multiple of a power of two above what
// `address` stands for.
__device__ inline uint32_t further(uint32_t address, int lines, int pieces) {
  return (address ^ (lines ^ pieces) % kBankPieces * kPieceBytes) + lines * kLineBytes +
         pieces / kBankPieces * kBankPieces * kPieceBytes;
}

// Waits until fewer than `stages` groups are pending. The instruction takes only a constant.
template <int kStages = kMinStages>
__device__ void wait_for_oldest_group(int stages) {
  if (stages == kStages || kStages == kMaxStages) {
    wait_for_copies<kStages - 1>();
  } else if constexpr (kStages < kMaxStages) {
    wait_for_oldest_group<kStages + 1>(stages);
  }
}

// sums[16][8] += left[16][k] * transpose(right[8][k]), where k is two pieces.
template <bool kFp8>
__device__ void multiply_add(float (&sums)[4], uint4 left, uint32_t right_first, uint32_t right_second) {
  if constexpr (kFp8) {
#if __CUDA_ARCH__ >= 890
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right_first), "r"(right_second));
#else
    __trap();
#endif
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right_first), "r"(right_second));
  }
}

// One thread's part in filling its warp's ring with weights. It walks the block's tiles step by step.
class WeightLoader {
 public:
  __device__ WeightLoader(const Job& job, int first_pair, int end_pair)
      : job_(job), pair_(first_pair), end_pair_(end_pair) {
    begin_tile();
  }

  // The first of the lines that this thread copies a piece of.
  __device__ static uint32_t line() { return lane() / kLinePieces; }
  __device__ static uint32_t piece() { return lane() % kLinePieces; }

  __device__ bool done() const { return pair_ >= end_pair_; }

  // Of this thread's piece, in bytes from the start of a row. It may lie past the end.
  __device__ uint32_t offset() const { return offset_; }

  __device__ void copy(uint32_t stage) const {
    const std::byte* in_first_row = job_.weight_bytes + offset_;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      stream_piece(further(stage + place_, i * kLinesPerCopy, 0), in_first_row + uint64_t{columns_[i]} * job_.row_bytes,
                   offset_ < ends_[i]);
    }
  }

  __device__ void advance() {
    offset_ += kStepBytes;
    if (offset_ - first_offset() < job_.row_bytes) return;
    pair_ += kTilePairs;
    begin_tile();
  }

 private:
  static constexpr int kCopies = kTileRows / kLinesPerCopy;

  __device__ static uint32_t first_offset() { return warp() * kLineBytes + piece() * kPieceBytes; }

  __device__ void begin_tile() {
    offset_ = first_offset();
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int pair = pair_ + line() + i * kLinesPerCopy % kTilePairs;
      const int column = job_.first_column(pair) + (i < kCopies / 2 ? 0 : job_.pair_distance);
      columns_[i] = column;
      ends_[i] = pair < end_pair_ && column < job_.shape.columns ? job_.row_bytes : 0;
    }
  }

  const Job& job_;
  int pair_;
  int end_pair_;
  uint32_t place_ = piece_offset(line(), piece());
  uint32_t offset_;
  uint32_t columns_[kCopies];  // the weight rows that this thread copies
  uint32_t ends_[kCopies];     // 0 for a row that does not exist
};

}  // namespace stoker::cuda::skinny
