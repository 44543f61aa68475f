#pragma once

// A block multiplies some columns of one expert by some of the rows that go to it. Only the GPU knows how many those
// are, so the grid has room for the worst case and each block looks its tile up in the counts. The rows are gathered as
// they are copied and scattered as they are written: nothing is sorted, and one graph serves any routing.
//
// The weights are the MMA's left operand, so a tile can have few rows. For SwiGLU, each 16 lines of a tile's weights
// are 8 rows of the gate and the same 8 of up, which then arrive in one thread.
//
// A Tile gives the sizes and the instructions that multiply:
//
//   kRows, kColumns, kStages  its size, and the depth of its ring
//   kLineGroups, kRowGroups   a warp's share, in groups of 16 lines of weights and of 8 rows
//   first_line(group), first_row()  where that share begins
//   publish()                 makes the thread's finished copies visible to the instructions
//   start(sums, stage)        begins to add a stage's products, and finish(sums) waits for them

#include <algorithm>

#include "kernels/cuda/attention/ragged.cuh"
#include "kernels/cuda/gemm/grouped_kernels.h"
#include "kernels/cuda/gemm/skinny_ring.cuh"
#include "kernels/cuda/support/launch.cuh"

namespace stoker::cuda::grouped {

using skinny::kPieceBytes;
using skinny::lane;
using skinny::warp;

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kLinePieces = 8;  // a line is one step of one row
inline constexpr int kLineBytes = kLinePieces * kPieceBytes;
inline constexpr int kCopyLines = kThreads / kLinePieces;
static_assert(kCopyLines == 16, "a thread must copy the same line of each MMA's weights");

// A stage of the ring holds one step of the weights, and then of the input.
template <typename Tile>
inline constexpr int kStageBytes = (Tile::kColumns + Tile::kRows) * kLineBytes;

// A thread's sums, in MMA fragments. Of each group of lines it has lane / 4 and the eighth after, and of each group of
// rows 2 * (lane % 4) and the next.
template <typename Tile>
using Sums = float[Tile::kLineGroups][Tile::kRowGroups][4];

template <typename Tile>
struct Shared {
  union {
    std::byte ring[Tile::kStages][kStageBytes<Tile>];
    Bf16 results[Tile::kRows][Tile::kColumns + kPackElements];  // the padding spreads a column over the banks
    int32_t counts[kMaxExperts];
  };
  int32_t choices[Tile::kRows];   // -1 past the expert's last
  float row_scales[Tile::kRows];  // in FP8
};

// The pieces of a line are permuted, so that the same piece of eight lines meets no bank conflict.
__device__ inline uint32_t place_of(uint32_t line, uint32_t piece) {
  return line * kLineBytes + (piece ^ line % 8) * kPieceBytes;
}

// Which rows of its expert's matrix a block takes.
struct Columns {
  __device__ Columns(const ProjectionShape& shape, int tile_columns, int expert)
      : paired(shape.finish == Finish::kSwiGlu),
        width(paired ? tile_columns / 2 : tile_columns),
        first(blockIdx.x * width),
        end(paired ? shape.columns / 2 : shape.columns),
        expert_start(int64_t{expert} * shape.columns) {}

  // The column of the output that a line of the tile's weights is for, from `first` on.
  __device__ int output_of(int line) const { return paired ? line / 16 * 8 + line % 8 : line; }
  __device__ bool has(int line) const { return first + output_of(line) < end; }
  __device__ int64_t weight_row(int line) const {
    return expert_start + first + output_of(line) + (paired && line % 16 >= 8 ? end : 0);
  }

  bool paired;
  int width;  // of the block's output
  int first;
  int end;
  int64_t expert_start;
};

// One thread's part in filling the ring.
template <typename Tile, bool kFp8>
class Loader {
 public:
  __device__ Loader(const Projection& job, const Columns& columns, const int32_t* choices)
      : row_bytes_(job.shape.inner * (kFp8 ? sizeof(Fp8) : sizeof(Bf16))),
        weights_(bytes(job.weights, job.fp8_weights) + columns.weight_row(line()) * row_bytes_),
        weights_stride_(columns.output_of(kCopyLines) * row_bytes_) {
#pragma unroll
    for (int i = 0; i < Tile::kColumns / kCopyLines; ++i) weight_lines_ += columns.has(line() + i * kCopyLines) ? 1 : 0;
#pragma unroll
    for (int i = 0; i < Tile::kRows / kCopyLines; ++i) {
      const int32_t choice = choices[line() + i * kCopyLines];
      inputs_[i] = bytes(job.input, job.fp8_input) + int64_t{job.input_row_of(max(choice, 0))} * row_bytes_;
      input_lines_ += choice >= 0 ? 1 : 0;
    }
  }

  __device__ int steps() const { return ceil_div(row_bytes_, kLineBytes); }

  // Ends one group of copies, also after the last step. What does not exist becomes zero.
  __device__ void copy(int step, uint32_t ring) const {
    const uint32_t to = ring + step % Tile::kStages * kStageBytes<Tile> + place_of(line(), threadIdx.x % kLinePieces);
    const int offset = step * kLineBytes + threadIdx.x % kLinePieces * kPieceBytes;
    const bool inside = offset < row_bytes_;
    if (step < steps()) {
#pragma unroll
      for (int i = 0; i < Tile::kColumns / kCopyLines; ++i) {
        copy_piece(to + i * kCopyLines * kLineBytes, weights_ + i * weights_stride_ + offset,
                   inside && i < weight_lines_);
      }
#pragma unroll
      for (int i = 0; i < Tile::kRows / kCopyLines; ++i) {
        copy_piece(to + (Tile::kColumns + i * kCopyLines) * kLineBytes, inputs_[i] + offset,
                   inside && i < input_lines_);
      }
    }
    commit_copies();
  }

 private:
  __device__ static int line() { return threadIdx.x / kLinePieces; }

  __device__ static const std::byte* bytes(const Bf16* values, const Fp8Matrix& fp8) {
    return kFp8 ? reinterpret_cast<const std::byte*>(fp8.values) : reinterpret_cast<const std::byte*>(values);
  }

  int row_bytes_;
  const std::byte* weights_;
  int weights_stride_;
  int weight_lines_ = 0;
  const std::byte* inputs_[Tile::kRows / kCopyLines];
  int input_lines_ = 0;
};

// Scales the sums and leaves their results in shared memory.
template <typename Tile, bool kFp8>
__device__ void store_results(const Sums<Tile>& sums, const Projection& job, const Columns& columns,
                              Shared<Tile>& shared) {
  const auto line = [](int group) { return Tile::first_line(group) + lane() / 4; };
  const auto scale_of = [&](int at) {
    return kFp8 && columns.has(at) ? job.fp8_weights.scales[columns.weight_row(at)] : 1;
  };
  float2 scales[Tile::kLineGroups];
#pragma unroll
  for (int c = 0; c < Tile::kLineGroups; ++c) scales[c] = {scale_of(line(c)), scale_of(line(c) + 8)};
#pragma unroll
  for (int r = 0; r < 2 * Tile::kRowGroups; ++r) {
    const int row = Tile::first_row() + r / 2 * 8 + 2 * (lane() % 4) + r % 2;
    const float row_scale = kFp8 ? shared.row_scales[row] : 1;
#pragma unroll
    for (int c = 0; c < Tile::kLineGroups; ++c) {
      const float first = sums[c][r / 2][r % 2] * (scales[c].x * row_scale);
      const float second = sums[c][r / 2][2 + r % 2] * (scales[c].y * row_scale);
      Bf16* to = &shared.results[row][columns.output_of(line(c))];
      to[0] = narrow(columns.paired ? swiglu(first, second) : first);
      if (!columns.paired) to[8] = narrow(second);
    }
  }
}

// Returns the block's expert, or their number if the block is one too many. The whole block calls it.
template <typename Tile>
__device__ int take_tile(const Routing& routing, int index, Shared<Tile>& shared) {
  for (int expert = threadIdx.x; expert < routing.experts; expert += kThreads)
    shared.counts[expert] = routing.counts[expert];
  __syncthreads();
  const auto [expert, tile] =
      attention::locate(index, routing.experts, [&](int at) { return ceil_div(shared.counts[at], Tile::kRows); });
  if (expert == routing.experts) return expert;
  for (int row = threadIdx.x; row < Tile::kRows; row += kThreads) {
    const int member = tile * Tile::kRows + row;
    shared.choices[row] =
        member < shared.counts[expert] ? routing.members[int64_t{expert} * routing.max_rows + member] : -1;
  }
  __syncthreads();
  return expert;
}

template <typename Tile, bool kFp8>
__global__ void __launch_bounds__(kThreads) grouped_kernel(const __grid_constant__ Projection job) {
  extern __shared__ __align__(8 * kLineBytes) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<Tile>*>(memory);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const int expert = take_tile(job.routing, blockIdx.z * gridDim.y + blockIdx.y, shared);
  if (expert == job.routing.experts) return;

  const Columns columns(job.shape, Tile::kColumns, expert);
  const Loader<Tile, kFp8> loader(job, columns, shared.choices);
  const uint32_t ring = shared_address(shared.ring);
#pragma unroll 1
  for (int step = 0; step < Tile::kStages - 1; ++step) loader.copy(step, ring);
  for (int row = threadIdx.x; kFp8 && row < Tile::kRows; row += kThreads) {
    shared.row_scales[row] = job.fp8_input.scales[job.input_row_of(max(shared.choices[row], 0))];
  }
  Sums<Tile> sums = {};
#pragma unroll 1
  for (int step = 0; step < loader.steps(); ++step) {
    wait_for_copies<Tile::kStages - 2>();
    Tile::publish();
    __syncthreads();
    Tile::template start<kFp8>(sums, ring + step % Tile::kStages * kStageBytes<Tile>);
    loader.copy(step + Tile::kStages - 1, ring);
    Tile::finish(sums);
  }

  __syncthreads();  // the results take the ring's place
  store_results<Tile, kFp8>(sums, job, columns, shared);
  __syncthreads();
  constexpr int kRowPacks = Tile::kColumns / kPackElements;
  const int column = threadIdx.x % kRowPacks * kPackElements;
  if (column >= columns.width || columns.first + column >= columns.end) return;
  for (int row = threadIdx.x / kRowPacks; row < Tile::kRows && shared.choices[row] >= 0; row += kThreads / kRowPacks) {
    Bf16* to = static_cast<Bf16*>(job.output) + int64_t{shared.choices[row]} * columns.end + columns.first + column;
    *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(&shared.results[row][column]);
  }
}

template <typename Tile>
void launch_tiles(const Projection& projection, cudaStream_t stream) {
  constexpr int kMaxGridHeight = 65535;
  const ProjectionShape& shape = projection.shape;
  const int most_tiles = std::min({shape.output_rows(), shape.output_rows() / Tile::kRows + shape.experts,
                                   shape.experts * ceil_div(shape.rows, Tile::kRows)});
  const dim3 grid(ceil_div(shape.columns, Tile::kColumns), std::min(most_tiles, kMaxGridHeight),
                  ceil_div(most_tiles, kMaxGridHeight));
  launch(shape.fp8 ? grouped_kernel<Tile, true> : grouped_kernel<Tile, false>,
         {.grid = grid, .block = dim3(kThreads), .shared_bytes = sizeof(Shared<Tile>)}, stream, projection);
}

template <typename Tile>
inline constexpr Kernel kKernel{{Tile::kRows, Tile::kColumns}, launch_tiles<Tile>};

}  // namespace stoker::cuda::grouped
