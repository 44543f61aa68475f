#pragma once

#include <cstdint>

#include "kernels/cuda/attention/attention.h"

namespace stoker::attention {

inline constexpr int kPageTokens = KvLayout::kPageTokens;
inline constexpr int kMaxGroup = 16;

// What every attention kernel is told.
struct Params {
  PagedCache cache;
  AttentionBatch batch;
  int layer = 0;
  int group = 0;                          // query heads for each KV head
  const int32_t* query_starts = nullptr;  // prefill only
  int rows = 0;                           // likewise
  KeySplit split;                         // likewise

  constexpr int heads() const { return group * cache.layout.kv_heads; }
};

// At least as many as the prefill tiles of `tile_rows` rows, which only the device can count.
constexpr int max_query_tiles(const Params& params, int tile_rows) {
  return (params.rows / (tile_rows / params.group) + params.batch.sequences) * params.cache.layout.kv_heads;
}

}  // namespace stoker::attention
