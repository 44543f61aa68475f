// One block on each SM takes an equal share of the weight rows, in tiles of 16. The warps of a block split a tile's
// inner dimension, and each streams its part through a ring of its own in shared memory, so that the main loop has no
// block-wide barrier. A block starts as soon as the one before it has left its SM, and fills the rings with weights
// before it waits for its input: memory then stays busy across the boundary between two kernels.
//
// A tile is eight pairs of rows, chosen so that both values that a finish combines (gate and up, or the two
// that RoPE rotates) arrive in one thread.

#include "kernels/cuda/gemm/skinny_gemm.h"

#include "kernels/cuda/gemm/skinny_inputs.cuh"
#include "kernels/cuda/support/launch.cuh"

namespace stoker::cuda {
namespace skinny {
namespace {

// Of a LoneRow, whose values pass through registers, and the norm's weights too.
constexpr int kMaxLoneWidth = 16384;
constexpr int kMaxLoneNormedWidth = 8192;

// One warp's sums over a tile, in MMA fragments.
template <typename Input>
class TileSums {
 public:
  // `weights` is the lane's place in the stage.
  __device__ void add(uint32_t stage, uint32_t weights, uint32_t step_offset, Input& input) {
#pragma unroll
    for (int piece = 0; piece < kLinePieces; piece += 4) {
      const uint4 first = load_fragments(further(stage + weights, 0, piece));
      const uint4 second = load_fragments(further(stage + weights, 0, piece + 2));
#pragma unroll
      for (int group = 0; group < Input::kGroups; ++group) {
        const uint4 rows = input.operand(stage, step_offset, piece, group);
        multiply_add<Input::kFp8>(sums_[group], first, rows.x, rows.y);
        multiply_add<Input::kFp8>(sums_[group], second, rows.z, rows.w);
      }
    }
  }

  __device__ void store(int rows, PartialSums* of_row) const {
    for (int group = 0; group < Input::kGroups; ++group) {
      for (int i = 0; i < 2; ++i) {
        const int row = group * kGroupRows + 2 * (lane() % 4) + i;
        if (row >= rows) continue;
        of_row[row][lane() / 4] = sums_[group][i];
        of_row[row][lane() / 4 + kTilePairs] = sums_[group][i + 2];
      }
    }
  }

 private:
  float sums_[Input::kGroups][4] = {};
};

// Shared memory holds the warps' rings, then what the input keeps, then the warps' results.
template <typename Input>
struct Layout {
  __host__ __device__ explicit Layout(const Job& job)
      : stage_bytes((kTileRows + Input::lines(job)) * kLineBytes),
        ring_bytes(job.stages * stage_bytes),
        resident(kWarps * ring_bytes),
        partials(resident + Input::resident_bytes(job)),
        bytes(partials + kWarps * job.shape.rows * sizeof(PartialSums)) {}

  uint32_t stage_bytes;
  uint32_t ring_bytes;
  uint32_t resident;
  uint32_t partials;
  uint32_t bytes;
};

template <typename Input>
__global__ void __launch_bounds__(kThreads, 1) kernel(const __grid_constant__ Job job) {
  extern __shared__ __align__(kBankPieces * kPieceBytes) std::byte shared[];
  const Layout<Input> layout(job);
  const uint32_t ring = shared_address(shared) + warp() * layout.ring_bytes;
  const uint32_t ring_end = ring + layout.ring_bytes;
  const uint32_t weights = piece_offset(lane() % kTileRows, lane() / kTileRows);
  auto* partials = reinterpret_cast<PartialSums*>(shared + layout.partials);
  const unsigned pairs = ceil_div(job.shape.columns, 2);
  const int first_pair = pairs * blockIdx.x / gridDim.x;
  const int end_pair = pairs * (blockIdx.x + 1) / gridDim.x;

  let_next_kernel_start();
  Input input(job, shared + layout.resident);
  WeightLoader loader(job, first_pair, end_pair);
  uint32_t offset = loader.offset();
#pragma unroll 1
  for (uint32_t stage = ring; stage < ring_end && !loader.done(); stage += layout.stage_bytes, loader.advance()) {
    loader.copy(stage);
    input.copy_constants(stage, loader.offset());
  }
  wait_for_earlier_kernels();
#pragma unroll 1
  for (uint32_t stage = ring; stage < ring_end; stage += layout.stage_bytes) {
    input.copy(stage, offset);
    commit_copies();
    offset = offset / kStepBytes + 1 < ceil_div(job.row_bytes, kStepBytes) ? offset + kStepBytes : offset % kStepBytes;
  }
  input.prepare();

  uint32_t stage = ring;
  for (int pair = first_pair; pair < end_pair; pair += kTilePairs) {
    const PairWriter writer(job, pair, end_pair);
    TileSums<Input> sums;
#pragma unroll 1
    for (uint32_t step_offset = 0; step_offset < job.row_bytes; step_offset += kStepBytes) {
      wait_for_oldest_group(job.stages);
      __syncwarp();
      sums.add(stage, weights, step_offset, input);
      __syncwarp();
      if (!loader.done()) {
        loader.copy(stage);
        input.copy_constants(stage, loader.offset());
        input.copy(stage, loader.offset());
        loader.advance();
      }
      commit_copies();
      stage = stage + layout.stage_bytes < ring_end ? stage + layout.stage_bytes : ring;
    }
    __syncthreads();  // the tile before has been written
    sums.store(job.shape.rows, partials + warp() * job.shape.rows);
    input.end_tile(partials + warp() * job.shape.rows);
    __syncthreads();
    if (writer.exists()) writer.write(partials, input.scale(partials));
  }
  wait_for_oldest_group<1>(1);  // a block with fewer steps than stages has copied input that it never used
}

// An SM can draw only half as much again as its share of the memory's bandwidth, so none may get two blocks. Where
// there is room for two, they do land together, on the SMs that the kernel before leaves first.
size_t more_than_half_an_sm() { return current_gpu().max_shared_bytes / 2 + 1024; }

template <typename Input>
void launch_with(const Job& job, cudaStream_t stream) {
  const int blocks = std::min(current_gpu().sm_count, ceil_div(job.shape.columns, 2));
  const size_t shared_bytes = std::max<size_t>(Layout<Input>(job).bytes, more_than_half_an_sm());
  launch(kernel<Input>, {.grid = dim3(blocks), .block = dim3(kThreads), .shared_bytes = shared_bytes}, stream, job);
}

template <Values kValues>
void launch_streamed(const Job& job, cudaStream_t stream) {
  static_assert(kMaxSkinnyRows == 2 * kGroupRows);
  if (job.shape.rows <= kGroupRows) return launch_with<StreamedRows<kValues, 1>>(job, stream);
  launch_with<StreamedRows<kValues, 2>>(job, stream);
}

template <bool kFp8>
void launch_lone(const Job& job, cudaStream_t stream) {
  if (job.norm.weights == nullptr) return launch_with<LoneRow<kFp8, false, kMaxLoneWidth>>(job, stream);
  launch_with<LoneRow<kFp8, true, kMaxLoneNormedWidth>>(job, stream);
}

Job make_job(const Projection& projection, int stages) {
  const ProjectionShape& shape = projection.shape;
  Job job{projection, static_cast<const std::byte*>(projection.weight_values()),
          static_cast<uint32_t>(shape.row_bytes()), stages, 1};
  if (shape.finish == Finish::kSwiGlu) job.pair_distance = shape.columns / 2;
  if (shape.finish == Finish::kRope) job.pair_distance = projection.rope.layout.head_dim / 2;
  return job;
}

// Whichever input the projection turns out to have.
size_t most_shared_bytes(const ProjectionShape& shape, int stages) {
  const Job job = make_job({.shape = shape}, stages);
  const bool may_be_lone = shape.rows == 1 && shape.inner <= kMaxLoneWidth;
  return std::max(Layout<StreamedRows<Values::kNormed, 1>>(job).bytes,
                  may_be_lone ? Layout<LoneRow<false, false, kMaxLoneWidth>>(job).bytes : 0);
}

}  // namespace
}  // namespace skinny

std::vector<SkinnyVariant> skinny_variants(const ProjectionShape& shape) {
  std::vector<SkinnyVariant> variants;
  for (int stages = skinny::kMinStages; stages <= skinny::kMaxStages && shape.rows <= kMaxSkinnyRows; ++stages) {
    if (skinny::most_shared_bytes(shape, stages) <= current_gpu().max_shared_bytes) variants.push_back({stages});
  }
  return variants;
}

bool skinny_prepares_input(const Projection& projection) {
  const int widest = projection.norm.weights != nullptr ? skinny::kMaxLoneNormedWidth : skinny::kMaxLoneWidth;
  return projection.shape.rows == 1 && projection.shape.inner <= widest && !projection.gated;
}

void skinny_gemm(const Projection& projection, SkinnyVariant variant, cudaStream_t stream) {
  using namespace skinny;
  const Job job = make_job(projection, variant.stages);
  if (job.fp8_input.values != nullptr) return launch_streamed<Values::kFp8>(job, stream);
  if (skinny_prepares_input(job)) return (job.shape.fp8 ? launch_lone<true> : launch_lone<false>)(job, stream);
  (job.norm.weights != nullptr ? launch_streamed<Values::kNormed> : launch_streamed<Values::kPlain>)(job, stream);
}

}  // namespace stoker::cuda
