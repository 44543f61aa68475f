#pragma once

// The two ways in which the skinny GEMM gets its input. Both have these members:
//
//   kGroups, kFp8        the groups of 8 rows in a product, and its type
//   lines(job)           what it adds to each stage
//   resident_bytes(job)  what it keeps in shared memory beside the rings
//   copy_constants()     adds to a stage what no earlier kernel writes, and copy() the rest
//   prepare()            for the whole block to call, once earlier kernels have finished
//   operand()            four pieces of a group's rows, in fragments
//   end_tile()           adds to the warp's results
//   scale()              the factor that a row's products still lack

#include "kernels/cuda/gemm/skinny_finish.cuh"

namespace stoker::cuda::skinny {

inline constexpr int kGroupRows = 8;

enum class Values : uint8_t { kPlain, kNormed, kFp8 };

// Rows that pass through the ring beside the weights, again for each tile. The norm's weights scale them on the way;
// the division by the root mean square can wait for the finish. In FP8 they have been quantised before.
template <Values kValues, int kGroupCount>
class StreamedRows {
 public:
  static constexpr int kGroups = kGroupCount;
  static constexpr bool kFp8 = kValues == Values::kFp8;

  __host__ __device__ static int lines(const Job& job) { return job.shape.rows + (kNormed ? 1 : 0); }
  __host__ __device__ static int resident_bytes(const Job& /*job*/) { return 0; }

  __device__ StreamedRows(const Job& job, std::byte* /*resident*/) : job_(job) {
    // Rows that do not exist repeat the last one; their sums are not used.
    for (int group = 0; group < kGroups; ++group) {
      const uint32_t row = min(group * kGroupRows + lane() % kGroupRows, job.shape.rows - 1);
      rows_from_[group] = piece_offset(kTileRows + row, lane() / kGroupRows);
    }
  }

  __device__ void copy_constants(uint32_t stage, uint32_t offset) const {
    if (!kNormed || WeightLoader::line() != 0) return;
    copy_piece(stage + norm_to_, reinterpret_cast<const std::byte*>(job_.norm.weights) + offset,
               offset < job_.row_bytes);
  }

  __device__ void copy(uint32_t stage, uint32_t offset) const {
    const auto* values = kFp8 ? reinterpret_cast<const std::byte*>(job_.fp8_input.values)
                              : reinterpret_cast<const std::byte*>(job_.input);
#pragma unroll
    for (int first = 0; first < kGroups * kGroupRows; first += kLinesPerCopy) {
      const int row = first + WeightLoader::line();
      if (row >= job_.shape.rows) continue;
      copy_piece(further(stage + rows_to_, first, 0), values + (row * job_.row_bytes + offset),
                 offset < job_.row_bytes);
    }
  }

  __device__ void prepare() {
    if (kFp8 && PairWriter::row() < job_.shape.rows) scale_ = job_.fp8_input.scales[PairWriter::row()];
  }

  __device__ uint4 operand(uint32_t stage, uint32_t /*step_offset*/, int piece, int group) {
    const uint4 rows = load_fragments(further(stage + rows_from_[group], 0, piece));
    if constexpr (!kNormed) return rows;
    // The sums of squares are the diagonal of the input times its transpose.
    multiply_add<false>(squares_[group], {rows.x, rows.x, rows.y, rows.y}, rows.x, rows.y);
    multiply_add<false>(squares_[group], {rows.z, rows.z, rows.w, rows.w}, rows.z, rows.w);
    const uint4 norm = load_fragments(further(stage + norm_from_, 0, piece));
    return {multiply(rows.x, norm.x), multiply(rows.y, norm.y), multiply(rows.z, norm.z), multiply(rows.w, norm.w)};
  }

  __device__ void end_tile(PartialSums* of_row) {
    for (int group = 0; group < kGroups && kNormed; ++group) {
      for (int i = 0; i < 2; ++i) {
        const int row = group * kGroupRows + 2 * (lane() % 4) + i;
        if (row < job_.shape.rows && row % kGroupRows == lane() / 4) of_row[row][kTileRows] = squares_[group][i];
        squares_[group][i] = 0;
      }
    }
  }

  __device__ float scale(const PartialSums* partials) const {
    if constexpr (!kNormed) return scale_;
    return inverse_rms(total(partials, job_.shape.rows, PairWriter::row(), kTileRows), job_.shape.inner,
                       job_.norm.epsilon);
  }

 private:
  static constexpr bool kNormed = kValues == Values::kNormed;

  __device__ static uint32_t multiply(uint32_t left, uint32_t right) {
    uint32_t product;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(left), "r"(right), "r"(0));
    return product;
  }

  const Job& job_;
  uint32_t rows_to_ = piece_offset(kTileRows + WeightLoader::line(), WeightLoader::piece());
  uint32_t norm_to_ = piece_offset(kTileRows + job_.shape.rows, WeightLoader::piece());
  uint32_t norm_from_ = piece_offset(kTileRows + job_.shape.rows, lane() / kGroupRows);
  uint32_t rows_from_[kGroups];
  float squares_[kGroups][4] = {};
  float scale_ = 1;
};

// A single row of at most kMaxWidth values. Every block norms it and, in FP8, quantises it for itself, which takes less
// time than the boundary to a kernel that did it once. It then stays in shared memory.
template <bool kQuantized, bool kNormed, int kMaxWidth>
class LoneRow {
 public:
  static constexpr int kGroups = 1;
  static constexpr bool kFp8 = kQuantized;

  __host__ __device__ static int lines(const Job& /*job*/) { return 0; }
  __host__ __device__ static int resident_bytes(const Job& job) {
    return ceil_div(job.row_bytes, kPassBytes) * kPassBytes + sizeof(float2[kWarps]);
  }

  __device__ LoneRow(const Job& job, std::byte* resident)
      : job_(job),
        values_(resident),
        from_(shared_address(resident) + warp() * kLineBytes + lane() / kGroupRows * kPieceBytes) {
    if constexpr (kNormed) load(job.norm.weights, norm_);
  }

  __device__ void copy_constants(uint32_t /*stage*/, uint32_t /*offset*/) const {}
  __device__ void copy(uint32_t /*stage*/, uint32_t /*offset*/) const {}

  __device__ void prepare() {
    uint4 raw[kPacks];
    load(job_.input, raw);
    float squares = 0;
    float largest = 0;
    for_each_pack([&](int i) {
      const Pack pack = weighted(raw, i);
      if constexpr (kNormed) squares += Pack::of(raw[i]).sum_of_squares();
      if constexpr (kFp8) {
        largest = fmaxf(largest, pack.largest());
      } else {
        reinterpret_cast<uint4*>(values_)[pack_index(i)] = kNormed ? pack.as_bf16() : raw[i];
      }
    });
    if constexpr (kFp8 || kNormed) combine(squares, largest);
    if constexpr (kFp8) {
      scale_ = fp8_scale(largest);
      const float inverse = 1 / scale_;
      for_each_pack(
          [&](int i) { reinterpret_cast<uint2*>(values_)[pack_index(i)] = weighted(raw, i).as_fp8(inverse); });
    }
    if constexpr (kFp8 || !kNormed) __syncthreads();
    if constexpr (kNormed) scale_ *= inverse_rms(squares, job_.shape.inner, job_.norm.epsilon);
  }

  __device__ uint4 operand(uint32_t /*stage*/, uint32_t step_offset, int piece, int /*group*/) const {
    return load_fragments(from_ + step_offset + piece * kPieceBytes);
  }

  __device__ void end_tile(PartialSums* /*of_row*/) const {}
  __device__ float scale(const PartialSums* /*partials*/) const { return scale_; }

 private:
  static constexpr int kPacks = kMaxWidth / (kThreads * kPackElements);
  static constexpr int kPassBytes = kThreads * kPackElements * (kFp8 ? sizeof(Fp8) : sizeof(Bf16));
  static_assert(kPassBytes % kStepBytes == 0, "the last step must find zeros past the row's end");

  __device__ static int pack_index(int i) { return i * kThreads + threadIdx.x; }

  // What lies past the end is zero.
  __device__ void load(const Bf16* row, uint4 (&packs)[kPacks]) const {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const bool exists = pack_index(i) * kPackElements < job_.shape.inner;
      packs[i] = exists ? reinterpret_cast<const uint4*>(row)[pack_index(i)] : uint4{};
    }
  }

  template <typename Visit>
  __device__ void for_each_pack(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (i * kPassBytes < job_.row_bytes) visit(i);
    }
  }

  __device__ Pack weighted(const uint4 (&raw)[kPacks], int i) const {
    Pack pack = Pack::of(raw[i]);
    for (int j = 0; j < kPackElements && kNormed; ++j) pack[j] *= Pack::of(norm_[i])[j];
    return pack;
  }

  // Over the whole block, with one barrier.
  __device__ void combine(float& squares, float& largest) const {
    auto* of_warp = reinterpret_cast<float2*>(values_ + resident_bytes(job_)) - kWarps;
    const float2 own = {kNormed ? warp_reduce(squares, Sum{}) : 0, kFp8 ? warp_reduce(largest, Max{}) : 0};
    if (lane() == 0) of_warp[warp()] = own;
    __syncthreads();
    squares = 0;
    for (int i = 0; i < kWarps; ++i) {
      squares += of_warp[i].x;
      largest = fmaxf(largest, of_warp[i].y);
    }
  }

  const Job& job_;
  std::byte* values_;
  uint32_t from_;
  uint4 norm_[kPacks];
  float scale_ = 1;
};

}  // namespace stoker::cuda::skinny
