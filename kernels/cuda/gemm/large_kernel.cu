// A cluster of two blocks stays on its SMs, and computes one tile after another. In each block one thread streams the
// input and half of the weights through a ring in shared memory, and two warpgroups multiply, 64 rows each. They write
// a tile's products during the first steps of the next tile, so that the tensor cores do not wait for that.

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // for 224 columns

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <tuple>
#include <utility>

#include "kernels/cuda/gemm/hopper.cuh"
#include "kernels/cuda/gemm/large_finish.cuh"
#include "kernels/cuda/support/launch.cuh"

namespace stoker::cuda::large {
namespace {

using namespace hopper;

static_assert(kStepBytes == kSwizzleBytes);
constexpr int kComputeWarps = kComputeThreads / kWarpSize;
constexpr int kComputeRegisters = 232;
constexpr int kCopyRegisters = 40;
constexpr int kRingBytes = 200 * 1024;
// The clusters that run at once take the tiles of a band of rows, so that they share their input in the L2 cache.
constexpr int kBandTiles = 8;

template <int kColumns>
struct Shared {
  struct alignas(1024) Stage {
    std::byte input[kBlockRows][kStepBytes];
    std::byte weights[2][kColumns / 2][kStepBytes];
  };
  static constexpr int kStages = kRingBytes / sizeof(Stage);

  Stage stages[kStages];
  WarpRoom rooms[kComputeWarps];
  uint64_t filled[kStages];
  uint64_t emptied[kStages];  // by both blocks, as each copies weights into both
};

// This block's rows of a tile, over the steps of one part.
struct Tile {
  __device__ __forceinline__ Tile(const Job& job, int index) : part(index / job.tiles()) {
    first_step = job.steps * part / job.splits;
    steps = job.steps * (part + 1) / job.splits - first_step;
    index %= job.tiles();
    const int band = index / (kBandTiles * job.column_tiles);
    const int within = index % (kBandTiles * job.column_tiles);
    const int height = min(kBandTiles, job.row_tiles - band * kBandTiles);
    first_row = (band * kBandTiles + within % height) * kTileRows + rank() * kBlockRows;
    first_column = within / height * job.output_columns;
  }

  static __device__ __forceinline__ int rank() { return blockIdx.x % kClusterBlocks; }
  static __device__ __forceinline__ int first() { return blockIdx.x / kClusterBlocks; }
  static __device__ __forceinline__ int stride() { return gridDim.x / kClusterBlocks; }

  int part;
  int first_step;
  int steps;
  int first_row;
  int first_column;
};

// One thread calls it. It asks for the first weights before it waits for the kernel ahead.
template <int kColumns>
__device__ __forceinline__ void copy_tiles(const Job& job, Shared<kColumns>& shared) {
  constexpr int kStages = Shared<kColumns>::kStages;
  constexpr uint16_t kBothBlocks = 0b11;
  const auto copy_weights = [&](const Tile& tile, int step, int stage) {
    Barrier::arrive_and_expect_tx(&shared.filled[stage], sizeof shared.stages[stage]);
    cute::SM90_TMA_LOAD_MULTICAST_2D::copy(
        &job.weight_map, &shared.filled[stage], kBothBlocks, job.row_tiles == 1 ? kReadOnce : kReadAgain,
        shared.stages[stage].weights[Tile::rank()], (tile.first_step + step) * kStepBytes,
        tile.first_column + Tile::rank() * job.half_distance);
  };

  const Tile first(job, Tile::first());
  int early_steps = min(first.steps, kStages);
  for (int step = 0; step < early_steps; ++step) copy_weights(first, step, step);
  wait_for_earlier_kernels();
  Cursor cursor;
  for (int index = Tile::first(); index < job.tiles() * job.splits; index += Tile::stride(), early_steps = 0) {
    const Tile tile(job, index);
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, cursor.advance(kStages)) {
      Barrier::wait(&shared.emptied[cursor.stage], cursor.phase ^ 1);
      if (step >= early_steps) copy_weights(tile, step, cursor.stage);
      cute::SM90_TMA_LOAD_2D::copy(&job.input_map, &shared.filled[cursor.stage], kReadAgain,
                                   shared.stages[cursor.stage].input, (tile.first_step + step) * kStepBytes,
                                   tile.first_row);
    }
  }
}

// For each of kTileColumns.
template <bool kFp8>
using Atoms = std::conditional_t<
    kFp8,
    std::tuple<gmma::MMA_64x128x32_F32E4M3E4M3_SS_TN<>, gmma::MMA_64x192x32_F32E4M3E4M3_SS_TN<>,
               gmma::MMA_64x224x32_F32E4M3E4M3_SS_TN<>, gmma::MMA_64x256x32_F32E4M3E4M3_SS_TN<>>,
    std::tuple<gmma::MMA_64x128x16_F32BF16BF16_SS<kK, kK>, gmma::MMA_64x192x16_F32BF16BF16_SS<kK, kK>,
               gmma::MMA_64x224x16_F32BF16BF16_SS<kK, kK>, gmma::MMA_64x256x16_F32BF16BF16_SS<kK, kK>>>;

// Starts one step's products, of the operands at those addresses in shared memory.
template <typename Atom, int kCount>
__device__ __forceinline__ void start_step(float (&sums)[kCount], bool is_first, uint32_t input, uint32_t weights) {
  pin(sums);
  cute::warpgroup_arrive();
#pragma unroll
  for (int byte = 0; byte < kStepBytes; byte += kSliceBytes) {
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      Atom::fma(describe_lines(input + byte), describe_lines(weights + byte), sums[kIndex]...,
                is_first && byte == 0 ? gmma::ScaleOut::Zero : gmma::ScaleOut::One);
    }(std::make_index_sequence<kCount>());
  }
  cute::warpgroup_commit_batch();
}

template <typename Atom, int kColumns, bool kFp8>
__device__ __forceinline__ void compute_tiles(const Job& job, Shared<kColumns>& shared, int warp) {
  using Products = TileProducts<kColumns, kFp8>;
  const auto release = [&](int stage) {
    Barrier::arrive(&shared.emptied[stage], lane_index(), lane_index() < kClusterBlocks);
  };
  const int warpgroup_row = warp / kWarpgroupWarps * kWarpgroupWarps * kWarpRows;
  const int end = job.tiles() * job.splits;
  const bool has_a_step_for_each_piece = job.steps >= Products::kPieces * job.splits;
  wait_for_earlier_kernels();
  Cursor cursor;
  float sums[kColumns / 2] = {};
  Products products(job, shared.rooms[warp]);
  int unwritten_pieces = 0;
  for (int index = Tile::first(); index < end; index += Tile::stride()) {
    const Tile tile(job, index);
    const Corner corner{tile.first_row + warp * kWarpRows, tile.first_column, tile.part};
    TileScales<kColumns> scales;
    if constexpr (kFp8) scales.start_loads(job, corner);
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, cursor.advance(shared.kStages)) {
      const auto& stage = shared.stages[cursor.stage];
      Barrier::wait(&shared.filled[cursor.stage], cursor.phase);
      start_step<Atom>(sums, step == 0, shared_address(stage.input[warpgroup_row]), shared_address(stage.weights));
      cute::warpgroup_wait<1>();
      pin(sums);
      if (step > 0) release(previous);
      previous = cursor.stage;
      if (step < unwritten_pieces) products.write_piece(step);
    }
    cute::warpgroup_wait<0>();
    pin(sums);
    release(previous);
    products.take(sums, scales, corner);
    unwritten_pieces = Products::kPieces;
    if (has_a_step_for_each_piece && index + Tile::stride() < end) continue;
#pragma unroll
    for (int piece = 0; piece < Products::kPieces; ++piece) products.write_piece(piece);
    unwritten_pieces = 0;
  }
  __syncwarp();
  cute::cluster_sync();  // the other block may still be releasing stages in this one
}

template <int kVariant, bool kFp8, int kColumns = kTileColumns[kVariant]>
__global__ void __launch_bounds__(kThreads, 1) large_kernel(const __grid_constant__ Job job) {
  static_assert(sizeof(Shared<kColumns>) <= 227 * 1024);
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<kColumns>*>(memory);
  const int warp = __shfl_sync(~0U, threadIdx.x / kWarpSize, 0);
  if (threadIdx.x == kComputeThreads) {
    cute::prefetch_tma_descriptor(&job.weight_map);
    cute::prefetch_tma_descriptor(&job.input_map);
  }
  if (threadIdx.x < shared.kStages) {
    Barrier::init(&shared.filled[threadIdx.x], 1);
    Barrier::init(&shared.emptied[threadIdx.x], kClusterBlocks * kComputeWarps);
    cutlass::arch::fence_view_async_shared();
    cutlass::arch::fence_barrier_init();
  }
  __syncwarp();
  cute::cluster_sync();
  let_next_kernel_start();

  if (warp >= kComputeWarps) {
    cutlass::arch::warpgroup_reg_dealloc<kCopyRegisters>();
    if (warp == kComputeWarps && cute::elect_one_sync()) copy_tiles(job, shared);
  } else {
    cutlass::arch::warpgroup_reg_alloc<kComputeRegisters>();
    compute_tiles<std::tuple_element_t<kVariant, Atoms<kFp8>>, kColumns, kFp8>(job, shared, warp);
  }
}

template <bool kFp8, int... kVariant>
const void* pick(int columns, std::integer_sequence<int, kVariant...>) {
  const std::array kernels{reinterpret_cast<const void*>(large_kernel<kVariant, kFp8>)...};
  return kernels.at(std::ranges::find(kTileColumns, columns) - kTileColumns.begin());
}

}  // namespace

const void* kernel_for(int columns, bool fp8) {
  constexpr auto kAll = std::make_integer_sequence<int, kTileColumns.size()>();
  return fp8 ? pick<true>(columns, kAll) : pick<false>(columns, kAll);
}

}  // namespace stoker::cuda::large
