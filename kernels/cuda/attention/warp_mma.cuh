#pragma once

#include "kernels/common/bf16.h"
#include "kernels/cuda/attention/fragments.cuh"
#include "kernels/cuda/support/device_math.cuh"

// The copies and products of the portable kernels: cp.async, ldmatrix and mma.sync.

namespace stoker::attention {

// Rows of kHeadDim values in shared memory, as 16-byte chunks. The chunks of a row are permuted, so that the same chunk
// of eight successive rows lies in eight different groups of banks.
template <int kHeadDim, int kRows, typename Element = Bf16>
struct SwizzledRows {
  static constexpr int kChunkValues = sizeof(uint4) / sizeof(Element);
  static constexpr int kRowChunks = kHeadDim / kChunkValues;

  uint4 chunks[kRows * kRowChunks];

  __device__ __forceinline__ uint4& at(int row, int chunk) {
    return chunks[row * kRowChunks + (chunk ^ (kRowChunks >= 8 ? row & 7 : row >> 1 & 3))];
  }
};

using cuda::commit_copies;
using cuda::shared_address;
using cuda::wait_for_copies;

enum class Reads : uint8_t { kAgain, kOnce };

// kThreads neighbouring threads copy the first `valid` rows, and zero the rest: a weight of zero does not cancel NaN.
template <int kThreads, Reads kReads = Reads::kAgain, int kHeadDim, int kRows, typename Element>
__device__ __forceinline__ void start_copy_rows(SwizzledRows<kHeadDim, kRows, Element>& to, const Element* from,
                                                int valid) {
  constexpr int kRowChunks = SwizzledRows<kHeadDim, kRows, Element>::kRowChunks;
  constexpr auto kCopy = kReads == Reads::kOnce ? cuda::stream_piece : cuda::copy_piece;
  const int thread = threadIdx.x % kThreads;
  const auto place_of = [&](int row) { return shared_address(&to.at(row, thread % kRowChunks)); };
  const uint32_t first_place = place_of(thread / kRowChunks);
  // The shuffle changes nothing, but hides the part of the address that all lanes share: see stream_piece().
  const uint32_t base = kReads == Reads::kOnce ? __shfl_sync(kAllLanes, first_place, lane_index()) : first_place;
#pragma unroll
  for (int first = 0; first < kRows; first += kThreads / kRowChunks) {
    const int row = first + thread / kRowChunks;
    kCopy(base + (place_of(row) - first_place), from + first * kHeadDim + to.kChunkValues * thread, row < valid);
  }
}

// Each lane names one row of one of four 8 x 8 matrices.
__device__ __forceinline__ Operand load_matrices(const uint4& row) {
  Operand result;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(result.pairs[0]), "=r"(result.pairs[1]), "=r"(result.pairs[2]), "=r"(result.pairs[3])
               : "r"(shared_address(&row))
               : "memory");
  return result;
}

__device__ __forceinline__ Operand load_transposed_matrices(const uint4& row) {
  Operand result;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(result.pairs[0]), "=r"(result.pairs[1]), "=r"(result.pairs[2]), "=r"(result.pairs[3])
               : "r"(shared_address(&row))
               : "memory");
  return result;
}

// Adds a 16 x 16 x 16 product to the columns from 16 * `block` on.
template <int kColumns>
__device__ __forceinline__ void multiply_add(Accumulator<kColumns>& sum, int block, const Operand& left,
                                             const Operand& right) {
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    float* to = &sum.values[8 * block + 4 * part];
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(to[0]), "+f"(to[1]), "+f"(to[2]), "+f"(to[3])
        : "r"(left.pairs[0]), "r"(left.pairs[1]), "r"(left.pairs[2]), "r"(left.pairs[3]), "r"(right.pairs[2 * part]),
          "r"(right.pairs[2 * part + 1]));
  }
}

// Adds queries times keys to the scores, for kSlabs slabs of 16 rows that share each load of the keys.
// `query(slab, step)` is the Operand for dimensions 16 * step on.
template <int kSlabs, int kHeadDim, int kTokens, typename Query>
__device__ __forceinline__ void add_scores(Accumulator<kTokens> (&scores)[kSlabs], Query query,
                                           SwizzledRows<kHeadDim, kTokens>& keys) {
  const int lane = lane_index();
#pragma unroll
  for (int step = 0; step < kHeadDim / 16; ++step) {
    Operand queries[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) queries[slab] = query(slab, step);
#pragma unroll
    for (int block = 0; block < kTokens / 16; ++block) {
      const Operand right = load_matrices(keys.at(16 * block + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) multiply_add(scores[slab], block, queries[slab], right);
    }
  }
}

// Folds a block of masked scores, and the values they weigh, into the output.
template <int kSlabs, int kHeadDim, int kTokens>
__device__ __forceinline__ void add_values(Accumulator<kHeadDim> (&output)[kSlabs],
                                           OnlineSoftmax<kHeadDim> (&softmax)[kSlabs],
                                           Accumulator<kTokens> (&scores)[kSlabs],
                                           SwizzledRows<kHeadDim, kTokens>& values) {
  Operands<kTokens> weights[kSlabs];
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    softmax[slab].weigh(scores[slab]);
    softmax[slab].rescale(output[slab]);
    weights[slab].round_from(scores[slab]);
  }
  const int lane = lane_index();
#pragma unroll
  for (int step = 0; step < kTokens / 16; ++step) {
#pragma unroll
    for (int block = 0; block < kHeadDim / 16; ++block) {
      const Operand right = load_transposed_matrices(values.at(16 * step + lane % 16, 2 * block + lane / 16));
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) multiply_add(output[slab], block, weights[slab].steps[step], right);
    }
  }
}

}  // namespace stoker::attention
