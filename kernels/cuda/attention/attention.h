#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kernels/common/bf16.h"
#include "kernels/common/kv_layout.h"
#include "kernels/common/layer_kinds.h"
#include "kernels/cuda/attention/key_split.h"

namespace stoker {

// The KV cache as the device addresses it. Only the pages that a page table names need be mapped.
struct PagedCache {
  KvLayout layout;
  const void* base = nullptr;
  int32_t max_pages = 0;
  // For prefill from FP8: room for pages of layout.widened(), at least as many as the longest sequence has.
  Bf16* widened = nullptr;
  int32_t widened_pages = 0;
};

// Successive sequences that prefill computes at once: all of a batch, or in FP8 as many as have room to be widened.
struct PrefillGroup {
  int sequences = 0;
  int pages = 0;  // of the longest
  attention::KeySplit split;
};

// What prefill and decode both read and write. Every pointer is to device memory. The queries are already rotated,
// and their keys and values are already in the pages.
struct AttentionBatch {
  int sequences = 0;
  const Bf16* queries = nullptr;        // rows that begin with [heads][head_dim]; 16-byte aligned
  int query_stride = 0;                 // elements from one row to the next; a multiple of 8
  Bf16* output = nullptr;               // [rows][heads][head_dim]; 16-byte aligned
  const int32_t* kv_lengths = nullptr;  // [sequences], counting the queries' own tokens
  const int32_t* page_table = nullptr;  // [sequences][page_table_stride]; entries past a length are not read
  int page_table_stride = 0;
  int window = kNoWindow;  // the pages that lie wholly before every query's window are not read
};

enum class AttentionPath : uint8_t {
  kBest,      // the Hopper prefill kernel where the GPU and the build have it, for heads of up to 128
  kPortable,  // the kernels for sm_80 and later
};

// Causal attention over the paged cache, scaled by 1 / sqrt(head_dim), on the device that is current when it is made.
// Equal batches give equal bits. The calls only enqueue kernels, and can be captured in a graph. They share a
// workspace of a few megabytes at most, so the kernels of one object must not run on two streams at once.
class PagedAttention {
 public:
  // Throws a bad-input Error unless head_dim is 64, 128 or 256 and each KV head serves 1 to 16 of the `heads`.
  PagedAttention(const PagedCache& cache, int heads, AttentionPath path = AttentionPath::kBest);
  PagedAttention(const PagedAttention&) = delete;
  PagedAttention& operator=(const PagedAttention&) = delete;
  ~PagedAttention();

  // Sequence s has rows query_starts[s] to query_starts[s + 1] of the queries and the output, which are the last of
  // its kv_lengths[s] positions. `query_starts` is [sequences + 1] in device memory, and none exceeds `rows`.
  void prefill(const AttentionBatch& batch, const int32_t* query_starts, int rows, int layer,
               std::span<const PrefillGroup> plan, cudaStream_t stream) const;

  // The plan for prefill() of exactly these sequences, with the fastest splits. The portable kernel never splits, nor
  // does a batch with a window.
  std::vector<PrefillGroup> plan_prefill(std::span<const attention::PrefillSequence> sequences,
                                         std::byte* workspace) const;

  // Sequence s has row s. A length of 0 marks a padding row, whose output is zero. The launch does not depend on the
  // lengths, so one graph serves them all.
  //
  // On sm_90 and later this is a programmatic dependent launch. Before it waits for the kernel ahead of it, it reads
  // the lengths, the page table and all but the last page of each sequence. Those must therefore come from a copy,
  // or from a kernel that an ordinary launch (or the start of a graph) separates from this one.
  void decode(const AttentionBatch& batch, int layer, cudaStream_t stream) const;

  bool uses_hopper_prefill() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace stoker
