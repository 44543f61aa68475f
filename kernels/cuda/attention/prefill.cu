#include "kernels/cuda/attention/prefill.h"
#include "kernels/cuda/attention/query_tile.cuh"
#include "kernels/cuda/attention/warp_mma.cuh"
#include "kernels/cuda/support/launch.cuh"

namespace stoker::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpThreads;
// Slabs of 16 rows for each warp. With one, reading shared memory takes as long as multiplying, but the registers hold
// no more of the largest heads.
template <int kHeadDim>
constexpr int kWarpSlabs = kHeadDim == 256 ? 1 : 2;
template <int kHeadDim>
constexpr int kTileRows = kWarps * kWarpSlabs<kHeadDim> * kWarpRows;

template <int kHeadDim>
struct Shared {
  WarpRows<kHeadDim> queries[kWarps][kWarpSlabs<kHeadDim>];  // and at the end the output
  SwizzledRows<kHeadDim, kPageTokens> keys;
  SwizzledRows<kHeadDim, kPageTokens> values;
};

template <int kHeadDim>
__device__ __forceinline__ void start_copy_queries(WarpRows<kHeadDim>& to, const Params& params,
                                                   const QueryTiling<kHeadDim, kTileRows<kHeadDim>>& tiling,
                                                   const QueryTile& tile, int first_row) {
  for (int index = lane_index(); index < kWarpRows * to.kRowChunks; index += kWarpThreads) {
    const int row = index / to.kRowChunks;
    const int chunk = index % to.kRowChunks;
    const Bf16* from = params.batch.queries + tiling.offset_of(tile, first_row + row, params.batch.query_stride);
    cuda::copy_piece(shared_address(&to.chunks[row][chunk]), from + 8 * chunk, tiling.has_row(tile, first_row + row));
  }
}

// One block for each tile. A page's values arrive while its keys are used, and the next keys while the values are.
template <int kHeadDim>
__global__ __launch_bounds__(kThreads) void prefill_kernel(const __grid_constant__ Params params) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<kHeadDim>*>(memory);
  cuda::wait_for_earlier_kernels();

  constexpr int kSlabs = kWarpSlabs<kHeadDim>;
  const QueryTiling<kHeadDim, kTileRows<kHeadDim>> tiling(params);
  const QueryTile tile = tiling.find(blockIdx.x);
  if (tile.tokens == 0) return;

  const int warp = warp_index();
  const auto first_row = [&](int slab) { return (warp * kSlabs + slab) * kWarpRows; };
  const auto query = [&](int slab, int step) {
    return load_matrices(shared.queries[warp][slab].chunks[lane_index() % 16][2 * step + lane_index() / 16]);
  };
  const auto start_copy_page = [&](SwizzledRows<kHeadDim, kPageTokens>& to, int head, int first_key) {
    const int page = __ldg(pages_of(params, tile.sequence) + first_key / kPageTokens);
    const Bf16* from = static_cast<const Bf16*>(params.cache.base) + params.cache.layout.keys(page, params.layer, head);
    start_copy_rows<kThreads>(to, from, tile.end_position() - first_key);
    commit_copies();
  };

  for (int slab = 0; slab < kSlabs; ++slab) {
    start_copy_queries(shared.queries[warp][slab], params, tiling, tile, first_row(slab));
  }
  const int window_start = tiling.template first_key_in_window<kPageTokens>(tile);
  start_copy_page(shared.keys, tile.kv_head, window_start);

  Accumulator<kHeadDim> output[kSlabs] = {};
  OnlineSoftmax<kHeadDim> softmax[kSlabs];
  for (int first_key = window_start; first_key < tile.end_position(); first_key += kPageTokens) {
    wait_for_copies<0>();
    __syncthreads();
    start_copy_page(shared.values, params.cache.layout.kv_heads + tile.kv_head, first_key);
    Accumulator<kPageTokens> scores[kSlabs] = {};
    add_scores(scores, query, shared.keys);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      tiling.mask(scores[slab], tile, first_row(slab), first_key);
      tiling.mask_window(scores[slab], tile, first_row(slab), first_key);
    }

    wait_for_copies<0>();
    __syncthreads();
    if (first_key + kPageTokens < tile.end_position()) {
      start_copy_page(shared.keys, tile.kv_head, first_key + kPageTokens);
    }
    add_values(output, softmax, scores, shared.values);
  }

#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    softmax[slab].normalize(output[slab]);
    tiling.store(output[slab], tile, first_row(slab), shared.queries[warp][slab]);
  }
}

template <int kHeadDim>
void launch(const Params& params, cudaStream_t stream) {
  const cuda::LaunchShape shape{.grid = max_query_tiles(params, kTileRows<kHeadDim>),
                                .block = kThreads,
                                .shared_bytes = sizeof(Shared<kHeadDim>)};
  cuda::launch(prefill_kernel<kHeadDim>, shape, stream, params);
}

}  // namespace

void portable_prefill(const Params& params, cudaStream_t stream) {
  const int head_dim = params.cache.layout.head_dim;
  (head_dim == 64 ? launch<64> : (head_dim == 128 ? launch<128> : launch<256>))(params, stream);
}

}  // namespace stoker::attention
