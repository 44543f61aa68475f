#pragma once

#include <cstdint>

namespace stoker {

// The KV cache is an array of pages of bf16 or FP8, the same on every back end:
//
//   [page][layer][K, V][kv head][token in page][head_dim]
//
// A page is one contiguous block, so copying it is one call, and no stride depends on how many pages there are.
// Keys are stored after RoPE. Slots past a sequence's length may hold any bits, NaN included.
struct KvLayout {
  static constexpr int kPageTokens = 64;

  int layers = 0;
  int kv_heads = 0;
  int head_dim = 0;
  bool fp8 = false;  // each value is rounded to FP8 as it is, with no scale

  constexpr int element_bytes() const { return fp8 ? 1 : 2; }
  constexpr int64_t head_elements() const { return int64_t{kPageTokens} * head_dim; }
  constexpr int64_t layer_elements() const { return 2 * head_elements() * kv_heads; }
  constexpr int64_t page_elements() const { return layer_elements() * layers; }
  constexpr int64_t page_bytes() const { return element_bytes() * page_elements(); }

  // One layer of it in bf16, which is how the prefill kernels read pages of FP8.
  constexpr KvLayout widened() const { return {1, kv_heads, head_dim}; }

  // Where a head's kPageTokens x head_dim block begins, in elements from the start of the cache.
  constexpr int64_t keys(int page, int layer, int head) const {
    return page * page_elements() + layer * layer_elements() + head * head_elements();
  }
  constexpr int64_t values(int page, int layer, int head) const { return keys(page, layer, kv_heads + head); }
};

}  // namespace stoker
