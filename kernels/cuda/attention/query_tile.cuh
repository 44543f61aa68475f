#pragma once

#include "kernels/cuda/attention/fragments.cuh"
#include "kernels/cuda/attention/params.h"
#include "kernels/cuda/attention/ragged.cuh"

namespace stoker::attention {

// The unit of prefill: successive tokens of one sequence, with all the query heads of one KV head. Row r of a tile is
// head r % group of token r / group. The heads thus share each load of the keys, and a tile spans few tokens, so that
// little of its work lies above the diagonal.
struct QueryTile {
  int sequence;
  int kv_head;
  int first_query;  // a row of the batch
  int first_position;
  int tokens;  // 0 for no tile

  // How many keys the last token sees.
  constexpr int end_position() const { return first_position + tokens; }
};

// A warp's rows of a tile in shared memory, as 16-byte chunks. The padding spreads a column over the banks.
template <int kHeadDim>
struct WarpRows {
  static constexpr int kRowChunks = kHeadDim / 8;

  uint4 chunks[kWarpRows][kRowChunks + 1];
};

// Divides a batch into tiles of kRows rows.
template <int kHeadDim, int kRows>
class QueryTiling {
 public:
  __device__ __forceinline__ explicit QueryTiling(const Params& params)
      : params_(params), group_reciprocal_(blocks_for(1 << 16, params.group)) {}

  __device__ __forceinline__ int tile_tokens() const { return token_of(kRows); }

  // The whole warp calls count() and find().
  __device__ __forceinline__ int count() const {
    return total_size(params_.batch.sequences, [&](int sequence) { return tiles_in(sequence); });
  }

  __device__ __forceinline__ QueryTile find(int index) const {
    const Place place = locate(index, params_.batch.sequences, [&](int sequence) { return tiles_in(sequence); });
    return place.sequence == params_.batch.sequences ? QueryTile{} : tile_at(place);
  }

  // A sequence's tiles are numbered from the longest down, so that short ones fill the gaps at the end of the kernel.
  // That order runs through as many heads at once as have room in L2.
  __device__ __forceinline__ QueryTile tile_at(Place place) const {
    const auto [sequence, offset] = place;
    const int length = __ldg(params_.batch.kv_lengths + sequence);
    const int tiles = tiles_of(sequence);
    const int max_heads = min(max(kTokensInL2 / length, 1), kv_heads());
    const int first_head = offset / (tiles * max_heads) * max_heads;
    const int heads = min(max_heads, kv_heads() - first_head);
    const int rank = offset - first_head * tiles;

    const int later_tokens = rank / heads * tile_tokens();
    const int tokens = min(tile_tokens(), queries_of(sequence) - later_tokens);
    return {.sequence = sequence,
            .kv_head = first_head + rank % heads,
            .first_query = __ldg(params_.query_starts + sequence + 1) - later_tokens - tokens,
            .first_position = length - later_tokens - tokens,
            .tokens = tokens};
  }

  __device__ __forceinline__ bool has_row(const QueryTile& tile, int row) const {
    return row < tile.tokens * params_.group;
  }

  // Where a tile's row is in a matrix with `stride` elements for each token.
  __device__ __forceinline__ int64_t offset_of(const QueryTile& tile, int row, int stride) const {
    const int token = token_of(row);
    return int64_t{tile.first_query + token} * stride + ((tile.kv_head - token) * params_.group + row) * kHeadDim;
  }

  // Applies the causal mask to a warp's scores for the rows from `first_row` on and the keys from `first_key` on.
  template <int kKeys>
  __device__ __forceinline__ void mask(Accumulator<kKeys>& scores, const QueryTile& tile, int first_row,
                                       int first_key) const {
    const int diagonal = tile.first_position - first_key;
    if (diagonal >= kKeys - 1) return;
    scores.mask_after({diagonal + token_of(first_row + thread_row(0)), diagonal + token_of(first_row + thread_row(1))});
  }

  // The first key of the block of kKeys in which the window of the tile's first token begins.
  template <int kKeys>
  __device__ __forceinline__ int first_key_in_window(const QueryTile& tile) const {
    return max(tile.first_position + 1 - params_.batch.window, 0) / kKeys * kKeys;
  }

  // Like mask(), for the keys before each row's window.
  template <int kKeys>
  __device__ __forceinline__ void mask_window(Accumulator<kKeys>& scores, const QueryTile& tile, int first_row,
                                              int first_key) const {
    const int edge = tile.first_position + 1 - params_.batch.window - first_key;
    if (edge + tile.tokens <= 1) return;
    scores.mask_before({edge + token_of(first_row + thread_row(0)), edge + token_of(first_row + thread_row(1))});
  }

  // Writes a warp's rows from `first_row` on. They pass through `staging`, the warp's own, to make whole sectors.
  __device__ __forceinline__ void store(const Accumulator<kHeadDim>& output, const QueryTile& tile, int first_row,
                                        WarpRows<kHeadDim>& staging) const {
    constexpr int kRowChunks = WarpRows<kHeadDim>::kRowChunks;
    const int lane = lane_index();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < output.kCount; i += 2) {
      uint4& chunk = staging.chunks[thread_row(output.half_of(i))][output.column_of(i) / 8];
      reinterpret_cast<uint32_t*>(&chunk)[lane % 4] = pack_bf16(output.values[i], output.values[i + 1]);
    }
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kWarpRows; first += kWarpThreads / kRowChunks) {
      const int row = first + lane / kRowChunks;
      const uint4 chunk = staging.chunks[row][lane % kRowChunks];
      Bf16* to = params_.batch.output + offset_of(tile, first_row + row, params_.heads() * kHeadDim);
      if (has_row(tile, first_row + row)) reinterpret_cast<uint4*>(to)[lane % kRowChunks] = chunk;
    }
  }

 protected:
  __device__ __forceinline__ int queries_of(int sequence) const {
    return __ldg(params_.query_starts + sequence + 1) - __ldg(params_.query_starts + sequence);
  }

  __device__ __forceinline__ int tiles_in(int sequence) const { return tiles_of(sequence) * kv_heads(); }

  const Params& params_;

 private:
  static constexpr int kTokensInL2 = (16 << 20) / (2 * kHeadDim * sizeof(Bf16));

  __device__ __forceinline__ int kv_heads() const { return params_.cache.layout.kv_heads; }

  // row / group, exact for rows below 4096.
  __device__ __forceinline__ int token_of(int row) const { return row * group_reciprocal_ >> 16; }

  // For each KV head.
  __device__ __forceinline__ int tiles_of(int sequence) const {
    return blocks_for(queries_of(sequence), tile_tokens());
  }

  int group_reciprocal_;
};

}  // namespace stoker::attention
