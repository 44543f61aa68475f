// One block stays on each SM and draws tiles, or parts of tiles, until none is left. Its warps have three jobs:
//
//   - one draws the tiles, and starts the copies of their queries and keys;
//   - one starts the copies of their values;
//   - two or three warpgroups compute, 64 rows of the tile each.
//
// The tensor cores are kept busy in two ways. A warpgroup starts the scores of one block of keys together with the
// values of the block before, also from one tile to the next, and takes the softmax while the latter runs. And the
// warpgroups start their products in turn, so that the softmax of one falls beside the products of another.

#include <cutlass/arch/reg_reconfig.h>

#include <algorithm>
#include <cute/arch/copy_sm90_tma.hpp>
#include <vector>

#include "kernels/cuda/attention/hopper_mma.cuh"
#include "kernels/cuda/attention/hopper_prefill.h"
#include "kernels/cuda/attention/hopper_ring.cuh"
#include "kernels/cuda/attention/tensor_map.h"
#include "kernels/cuda/attention/tile_parts.cuh"
#include "kernels/cuda/support/launch.cuh"

namespace stoker::attention {
namespace {

constexpr int kBlockPages = kBlockKeys / kPageTokens;
constexpr int kTileSlots = 2;
// A part is looked up again after the ring has released it, as registers are too scarce to hold all of it.
constexpr int kKeptParts = 2 * kTileSlots;
constexpr int kMergeThreads = 512;
constexpr auto kCacheHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);

// Parts cost the kernel 3%, so it has a version for each kind: WholeTile, TilePart or WindowedTile.
template <int kDim, typename PartKind>
struct Shape {
  static constexpr int kHeadDim = kDim;
  static constexpr bool kSplit = std::is_same_v<PartKind, TilePart>;
  static constexpr bool kWindowed = std::is_same_v<PartKind, WindowedTile>;
  // With small heads the softmax takes longer than the products, and it takes a third warpgroup to hide it.
  static constexpr int kWarpgroups = kHeadDim == 64 ? 3 : 2;
  static constexpr int kBlockSlots = kHeadDim == 64 ? 4 : 2;
  static constexpr int kComputeRegisters = kWarpgroups == 3 ? 160 : 232;
  static constexpr int kCopyRegisters = kWarpgroups == 3 ? 32 : 40;

  static constexpr int kComputeWarps = kWarpgroups * kWarpgroupWarps;
  static constexpr int kThreads = (1 + kWarpgroups) * kWarpgroupThreads;
  static constexpr int kRows = kWarpgroups * kWarpgroupRows;
  using Tiling = TileParts<kHeadDim, kRows>;
  using Part = PartKind;
  using Block = Panels<kHeadDim, kBlockKeys>;
};

template <typename Shape>
struct Shared {
  Panels<Shape::kHeadDim, Shape::kRows> queries[kTileSlots];
  typename Shape::Block keys[Shape::kBlockSlots];
  typename Shape::Block values[Shape::kBlockSlots];
  WarpRows<Shape::kHeadDim> staging[Shape::kComputeWarps];
  typename Shape::Part parts[kKeptParts];
  Ring<kTileSlots> tile_ring;  // for the queries and the parts
  Ring<Shape::kBlockSlots> key_ring;
  Ring<Shape::kBlockSlots> value_ring;
};

struct Arguments {
  CUtensorMap queries;
  CUtensorMap pages;
  Params params;
  unsigned* tiles_drawn;
};

enum class Matrix : uint8_t { kKeys, kValues };

// Copies a part's keys or values. `item` counts the blocks copied.
template <Matrix kMatrix, typename Shape>
__device__ __forceinline__ void copy_blocks(const Arguments& arguments, Shared<Shape>& shared,
                                            const typename Shape::Part& part, unsigned& item) {
  const QueryTile& tile = part.tile;
  const Params& params = arguments.params;
  const int kv_heads = params.cache.layout.kv_heads;
  const int first_row = ((2 * params.layer + (kMatrix == Matrix::kValues)) * kv_heads + tile.kv_head) * kPageTokens;
  auto& ring = kMatrix == Matrix::kKeys ? shared.key_ring : shared.value_ring;
  auto& blocks = kMatrix == Matrix::kKeys ? shared.keys : shared.values;

  for (int first_key = part.first_key; first_key < part.end_key(); first_key += kBlockKeys) {
    int pages[kBlockPages];
    int zeros[kBlockPages];
#pragma unroll
    for (int i = 0; i < kBlockPages; ++i) {
      // Past the end, any keys will do, since their scores are masked. But a weight of zero does not cancel NaN.
      const int key = first_key + i * kPageTokens;
      pages[i] = __ldg(pages_of(params, tile.sequence) + min(key, tile.end_position() - 1) / kPageTokens);
      zeros[i] = kMatrix == Matrix::kKeys ? 0 : min(max(key + kPageTokens - tile.end_position(), 0), kPageTokens);
    }
    ring.fill(item++, sizeof(blocks[0]), [&](int slot, uint64_t* barrier) {
#pragma unroll
      for (int i = 0; i < kBlockPages; ++i) {
#pragma unroll
        for (int panel = 0; panel < Shape::Block::kCount; ++panel) {
          cute::SM90_TMA_LOAD_4D::copy(&arguments.pages, barrier, kCacheHint,
                                       blocks[slot].values[panel][i * kPageTokens], panel * kPanelColumns, zeros[i],
                                       first_row - zeros[i], pages[i]);
        }
      }
    });
  }
}

// Each tile is followed by one draw, so the kernel's last draw wraps the count round to zero.
__device__ __forceinline__ int draw_tile(unsigned* tiles_drawn, int tiles) {
  const unsigned drawn = lane_index() == 0 ? atomicInc(tiles_drawn, tiles - 1) : 0;
  return gridDim.x + __shfl_sync(kAllLanes, drawn, 0);
}

template <typename Shape>
__device__ __forceinline__ void copy_queries_and_keys(const Arguments& arguments, Shared<Shape>& shared) {
  const int group = arguments.params.group;
  const typename Shape::Tiling tiling(arguments.params);
  const int query_bytes = tiling.tile_tokens() * group * Shape::kHeadDim * sizeof(Bf16);
  const int tiles = Shape::kSplit ? tiling.part_count() : tiling.count();
  unsigned item = 0;
  unsigned block_item = 0;
  for (int index = blockIdx.x; index < tiles; index = draw_tile(arguments.tiles_drawn, tiles)) {
    typename Shape::Part part;
    if constexpr (Shape::kSplit) {
      part = tiling.find_part(index);
    } else {
      part = {tiling.find(index)};
    }
    if constexpr (Shape::kWindowed) part.first_key = tiling.template first_key_in_window<kBlockKeys>(part.tile);
    shared.tile_ring.fill(item, query_bytes, [&](int slot, uint64_t* barrier) {
      shared.parts[item % kKeptParts] = part;
#pragma unroll
      for (int panel = 0; panel < Shape::Block::kCount; ++panel) {
        cute::SM90_TMA_LOAD_3D::copy(&arguments.queries, barrier, kCacheHint, shared.queries[slot].values[panel],
                                     panel * kPanelColumns, part.tile.kv_head * group, part.tile.first_query);
      }
    });
    ++item;
    copy_blocks<Matrix::kKeys>(arguments, shared, part, block_item);
  }
  shared.tile_ring.fill(item, 0, [&](int, uint64_t*) { shared.parts[item % kKeptParts] = {}; });
}

template <typename Shape>
__device__ __forceinline__ void copy_values(const Arguments& arguments, Shared<Shape>& shared) {
  unsigned block_item = 0;
  for (unsigned item = 0;; ++item) {
    shared.tile_ring.wait(item);
    const auto part = shared.parts[item % kKeptParts];
    if (part.tile.tokens == 0) return;
    __syncwarp();
    shared.tile_ring.release(item);
    copy_blocks<Matrix::kValues>(arguments, shared, part, block_item);
  }
}

// One thread's part in a computing warpgroup.
template <typename Shape>
class Compute {
 public:
  __device__ __forceinline__ Compute(const Params& params, Shared<Shape>& shared, int warp)
      : shared_(shared), tiling_(params), warp_(warp) {}

  __device__ __forceinline__ void run() {
    if (!take_tile()) return;
    if (warpgroup() == Shape::kWarpgroups - 1) pass_turn();
    first_step();
    while (true) {
      for (int first_key = part_.first_key + kBlockKeys; first_key < part_.end_key(); first_key += kBlockKeys) {
        step(first_key);
        softmax_.rescale(output_);
      }
      shared_.tile_ring.release(tile_item_++);
      const QueryTile tile = part_.tile;
      const Softmax softmax = softmax_;
      if (!take_tile()) {
        last_step();
        return store(tile, softmax);
      }
      step(part_.first_key);
      store(tile, softmax);
      output_ = {};
    }
  }

 private:
  using Softmax = OnlineSoftmax<Shape::kHeadDim>;

  __device__ __forceinline__ int warpgroup() const { return warp_ / kWarpgroupWarps; }

  __device__ __forceinline__ void wait_for_turn() const {
    cutlass::arch::NamedBarrier::sync(2 * kWarpgroupThreads, warpgroup());
  }

  __device__ __forceinline__ void pass_turn() const {
    cutlass::arch::NamedBarrier::arrive(2 * kWarpgroupThreads, (warpgroup() + 1) % Shape::kWarpgroups);
  }

  __device__ __forceinline__ bool take_tile() {
    shared_.tile_ring.wait(tile_item_);
    part_ = shared_.parts[tile_item_ % kKeptParts];
    softmax_ = {};
    return part_.tile.tokens > 0;
  }

  __device__ __forceinline__ void start_next_scores() {
    const int slot = shared_.key_ring.wait(block_item_);
    wait_for_turn();
    start_scores(scores_, shared_.queries[tile_item_ % kTileSlots], warpgroup() * kWarpgroupRows, shared_.keys[slot]);
  }

  __device__ __forceinline__ void start_previous_values() {
    start_values(output_, weights_, shared_.values[shared_.value_ring.wait(block_item_ - 1)]);
  }

  template <int kPending>
  __device__ __forceinline__ void weigh_scores(int first_key) {
    finish_product<kPending>(scores_);
    shared_.key_ring.release(block_item_);
    tiling_.mask(scores_, part_.tile, warp_ * kWarpRows, first_key);
    if constexpr (Shape::kWindowed) tiling_.mask_window(scores_, part_.tile, warp_ * kWarpRows, first_key);
    softmax_.weigh(scores_);
  }

  __device__ __forceinline__ void first_step() {
    start_next_scores();
    pass_turn();
    weigh_scores<0>(part_.first_key);
    weights_.round_from(scores_);
    ++block_item_;
  }

  // Finds the weights of the keys from `first_key` on, while it adds the values of the block before to the output.
  __device__ __forceinline__ void step(int first_key) {
    start_next_scores();
    start_previous_values();
    pass_turn();
    weigh_scores<1>(first_key);
    pin(scores_);
    // This returns at once, but its branch keeps the assembler from moving the wait below ahead of the softmax.
    if constexpr (Shape::kWarpgroups == 2) shared_.value_ring.wait(block_item_ - 1);
    finish_product<0>(output_);
    shared_.value_ring.release(block_item_ - 1);
    weights_.round_from(scores_);
    ++block_item_;
  }

  __device__ __forceinline__ void last_step() {
    start_previous_values();
    finish_product<0>(output_);
  }

  __device__ __forceinline__ void store(const QueryTile& tile, const Softmax& softmax) {
    softmax.normalize(output_);
    if constexpr (Shape::kSplit) {
      const int slot = shared_.parts[(tile_item_ - 1) % kKeptParts].slot;
      if (slot >= 0) return tiling_.save(output_, softmax, tile, slot, warp_ * kWarpRows);
    }
    tiling_.store(output_, tile, warp_ * kWarpRows, shared_.staging[warp_]);
  }

  Shared<Shape>& shared_;
  const typename Shape::Tiling tiling_;
  const int warp_;  // among those that compute
  unsigned tile_item_ = 0;
  unsigned block_item_ = 0;
  typename Shape::Part part_;
  Softmax softmax_;
  Accumulator<kBlockKeys> scores_;
  Operands<kBlockKeys> weights_;
  Accumulator<Shape::kHeadDim> output_ = {};
};

template <typename Shape>
__global__ __launch_bounds__(Shape::kThreads,
                             1) void hopper_prefill_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<Shape>*>(memory);
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&arguments.queries);
    cute::prefetch_tma_descriptor(&arguments.pages);
    shared.tile_ring.init(Shape::kComputeWarps + 1);
    shared.key_ring.init(Shape::kComputeWarps);
    shared.value_ring.init(Shape::kComputeWarps);
    cutlass::arch::fence_view_async_shared();
  }
  __syncthreads();
  cuda::wait_for_earlier_kernels();
  if constexpr (Shape::kSplit) cuda::let_next_kernel_start();

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Shape::kCopyRegisters>();
    if (warp == 0) copy_queries_and_keys(arguments, shared);
    if (warp == 1) copy_values(arguments, shared);
  } else {
    cutlass::arch::warpgroup_reg_alloc<Shape::kComputeRegisters>();
    Compute<Shape>(arguments.params, shared, warp - kWarpgroupWarps).run();
  }
}

// It starts after the kernel above has waited, so only the parts are still being written.
template <typename Shape>
__global__ __launch_bounds__(kMergeThreads) void merge_kernel(const __grid_constant__ Params params) {
  cuda::let_next_kernel_start();
  typename Shape::Tiling(params).merge([] { cuda::wait_for_earlier_kernels(); });
}

template <typename Shape>
void launch_shape(const Params& params, const CUtensorMap& pages, unsigned* tiles_drawn, cudaStream_t stream) {
  const Arguments arguments{map_queries(params, Shape::kRows / params.group), pages, params, tiles_drawn};
  const int most_parts = max_query_tiles(params, Shape::kRows) + params.split.parts;
  const cuda::LaunchShape shape{.grid = std::min(most_parts, cuda::current_gpu().sm_count),
                                .block = Shape::kThreads,
                                .shared_bytes = sizeof(Shared<Shape>)};
  cuda::launch(hopper_prefill_kernel<Shape>, shape, stream, arguments);
  if constexpr (Shape::kSplit) {
    cuda::launch(merge_kernel<Shape>, {.grid = params.split.parts, .block = kMergeThreads}, stream, params);
  }
}

template <int kHeadDim>
void launch_heads(const Params& params, const CUtensorMap& pages, unsigned* tiles_drawn, cudaStream_t stream) {
  auto start =
      params.split.parts > 0 ? launch_shape<Shape<kHeadDim, TilePart>> : launch_shape<Shape<kHeadDim, WholeTile>>;
  if (params.batch.window != kNoWindow) start = launch_shape<Shape<kHeadDim, WindowedTile>>;
  start(params, pages, tiles_drawn, stream);
}

template <typename Shape>
void load_kernels() {
  cuda::load_kernel(reinterpret_cast<const void*>(hopper_prefill_kernel<Shape>));
  cuda::load_kernel(reinterpret_cast<const void*>(merge_kernel<Shape>));
}

}  // namespace

HopperPrefill::HopperPrefill(const PagedCache& cache)
    : pages_(map_pages(cache)), tiles_drawn_(cuda::to_device(std::vector<unsigned>(1))) {
  // No warm-up has a context long enough to load these, and a hand-over should not wait for that.
  (cache.layout.head_dim == 64 ? load_kernels<Shape<64, TilePart>> : load_kernels<Shape<128, TilePart>>)();
}

KeySplit HopperPrefill::split_keys(std::span<const PrefillSequence> sequences, const KvLayout& layout, int group) {
  const int rows = layout.head_dim == 64 ? Shape<64, TilePart>::kRows : Shape<128, TilePart>::kRows;
  return choose_key_split(sequences, {rows / group, layout.kv_heads, cuda::current_gpu().sm_count});
}

void HopperPrefill::launch(const Params& params, cudaStream_t stream) const {
  const auto start = params.cache.layout.head_dim == 64 ? launch_heads<64> : launch_heads<128>;
  start(params, pages_, tiles_drawn_.data(), stream);
}

}  // namespace stoker::attention
