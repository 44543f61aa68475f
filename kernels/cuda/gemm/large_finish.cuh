#pragma once

// How a warp of the large GEMM turns its 16 rows of sums into output.

#include "kernels/cuda/gemm/large_job.h"
#include "kernels/cuda/support/device_math.cuh"

namespace stoker::cuda::large {

inline constexpr int kWarpRows = 16;
inline constexpr int kLinePacks = 8;

// A warp's own shared memory.
struct WarpRoom {
  uint4 lines[kWarpRows][kLinePacks];  // some columns of the output, so that they leave in whole lines
  alignas(float4) float column_scales[kTileColumns.back()];

  __device__ __forceinline__ uint4& pack_at(int row, int pack) { return lines[row][pack ^ row % kLinePacks]; }
};

// Where a warp's rows of a tile begin.
struct Corner {
  int row;
  int column;
  int part;
};

// The scales of a warp's rows and columns in FP8. They arrive while the tile is multiplied.
template <int kColumns>
struct TileScales {
  static_assert(kColumns <= kWarpSize * kPackElements);

  __device__ __forceinline__ void start_loads(const Job& job, const Corner& corner) {
    const int within = lane_index() * kPackElements;
    const int column = corner.column + within / (kColumns / 2) * job.half_distance + within % (kColumns / 2);
    columns = Pack::load(job.fp8_weights.scales + min(column, job.shape.columns - kPackElements));
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      rows[which] = job.fp8_input.scales[min(corner.row + lane_index() / 4 + 8 * which, job.shape.rows - 1)];
    }
  }

  Pack columns;
  float rows[2];
};

// A tile's products in bf16. They take half the registers of its sums, so they can wait beside the next tile's sums,
// and be written piece by piece while the tensor cores work on those.
//
// Of each eight columns, an *octet*, a thread holds two: first for the row lane / 4, and then for the eighth after it.
// A *square* is two octets.
template <int kColumns, bool kFp8>
class TileProducts {
 public:
  static constexpr int kSquares = kColumns / 16;
  static constexpr int kPieces = kSquares / 2;
  static_assert(kSquares % 2 == 0);

  __device__ __forceinline__ TileProducts(const Job& job, WarpRoom& room) : job_(job), room_(room) {}

  // Every piece of the tile before must have been written.
  __device__ __forceinline__ void take(const float (&sums)[kColumns / 2], const TileScales<kColumns>& scales,
                                       const Corner& corner) {
    corner_ = corner;
    if constexpr (kFp8) {
      __syncwarp();
      scales.columns.store(room_.column_scales + lane_index() * kPackElements);
      __syncwarp();
    }
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      Pack values;
#pragma unroll
      for (int i = 0; i < kPackElements; ++i) {
        values[i] = sums[square * kPackElements + i];
        if constexpr (kFp8) {
          const float2 two =
              reinterpret_cast<const float2*>(room_.column_scales)[8 * square + i / 4 * 4 + lane_index() % 4];
          values[i] = values[i] * (i % 2 == 0 ? two.x : two.y) * scales.rows[i / 2 % 2];
        }
      }
      squares_[square] = values.as_bf16();
    }
  }

  // In order, from 0 to kPieces - 1.
  __device__ __forceinline__ void write_piece(int piece) const {
    if (corner_.row >= job_.shape.rows) return;
    if (job_.shape.finish == Finish::kSwiGlu) {
      Pack gate = Pack::of(square_at<0, 1>(piece));
      const Pack up = Pack::of(square_at<kPieces, 1>(piece));
#pragma unroll
      for (int i = 0; i < kPackElements; ++i) gate[i] = swiglu(gate[i], up[i]);
      stage(piece, gate.as_bf16());
      write_if_whole(piece, kPieces);
    } else {
      stage(2 * piece, square_at<0, 2>(piece));
      stage(2 * piece + 1, square_at<1, 2>(piece));
      write_if_whole(2 * piece + 1, kSquares);
    }
  }

 private:
  static constexpr int kLineSquares = kLinePacks / 2;

  // squares_[kFirst + kStride * piece]. A plain index would move the array out of the registers.
  template <int kFirst, int kStride>
  __device__ __forceinline__ uint4 square_at(int piece) const {
    uint4 square = squares_[kFirst];
#pragma unroll
    for (int each = 1; each < kPieces; ++each) {
      if (each == piece) square = squares_[kFirst + kStride * each];
    }
    return square;
  }

  __device__ __forceinline__ void stage(int square, uint4 values) const {
    store_fragments(&room_.pack_at(lane_index() % kWarpRows, square % kLineSquares * 2 + lane_index() / kWarpRows),
                    values);
  }

  // Writes the staged lines if that square of the output was the last of them.
  __device__ __forceinline__ void write_if_whole(int square, int squares) const {
    const int staged = square % kLineSquares + 1;
    if (staged < kLineSquares && square + 1 < squares) return;
    __syncwarp();
    write_lines(corner_.column + square / kLineSquares * kLinePacks * kPackElements, 2 * staged);
    __syncwarp();
  }

  __device__ __forceinline__ void write_lines(int first_column, int packs) const {
    constexpr int kRowsAtOnce = kWarpSize / kLinePacks;
    constexpr int kRounds = kWarpRows / kRowsAtOnce;
    const int stride = output_stride(job_.shape);
    const int pack = lane_index() % kLinePacks;
    const int row = lane_index() / kLinePacks;
    const int column = first_column + pack * kPackElements;
    const int rows_left = pack < packs && column < stride ? job_.shape.rows - corner_.row - row : 0;
    Bf16* to =
        static_cast<Bf16*>(job_.output) + int64_t{corner_.part * job_.shape.rows + corner_.row + row} * stride + column;
    uint4 values[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) values[i] = room_.pack_at(row + i * kRowsAtOnce, pack);
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      auto* line = reinterpret_cast<uint4*>(to + i * kRowsAtOnce * stride);
      if (i * kRowsAtOnce >= rows_left) continue;
      job_.shape.finish == Finish::kAdd ? add_to(line, values[i]) : __stcg(line, values[i]);
    }
  }

  // The reverse of load_fragments().
  static __device__ __forceinline__ void store_fragments(uint4* piece, uint4 fragments) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(piece)),
                 "r"(fragments.x), "r"(fragments.y), "r"(fragments.z), "r"(fragments.w)
                 : "memory");
  }

  // The L2 cache does the adding, so nothing waits for a load. No other thread adds to the same values.
  static __device__ __forceinline__ void add_to(uint4* sums, uint4 values) {
    asm volatile("red.global.add.noftz.v4.bf16x2 [%0], {%1,%2,%3,%4};" ::"l"(__cvta_generic_to_global(sums)),
                 "r"(values.x), "r"(values.y), "r"(values.z), "r"(values.w)
                 : "memory");
  }

  const Job& job_;
  WarpRoom& room_;
  Corner corner_{};
  uint4 squares_[kSquares] = {};
};

}  // namespace stoker::cuda::large
