#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cuda/attention/key_split.h"
#include "kernels/cuda/sampling/sampler.h"
#include "worker/backends/backend.h"

// How a batch is described to the GPU: one block of memory, filled on the host and then copied.

namespace stoker::cuda {

// A step's rows are its tokens. Sequences of one token come first, since they have their own attention kernel.
struct StepShape {
  int rows = 0;
  int decodes = 0;   // sequences of one token
  int prefills = 0;  // longer ones
  int samples = 0;
  int scores = 0;
  std::vector<attention::PrefillSequence> prefill_sizes;  // of a real batch

  // The shape of a step that only decodes and samples every row, after padding. A graph exists for each.
  static StepShape decoding(int bucket) { return {.rows = bucket, .decodes = bucket, .samples = bucket}; }
  static StepShape of(std::span<const BatchEntry> batch);

  bool only_decodes() const { return samples == rows && scores == 0; }
  // If so, the other rows are dropped after the last layer's attention, and sample i goes on as row i.
  bool keeps_only_samples() const { return samples < rows && scores == 0; }
  int sequences() const { return decodes + prefills; }
};

// The arrays in a block. Where each lies depends only on the shape.
struct StepArrays {
  StepArrays(std::byte* block, const StepShape& shape, int max_context);

  int32_t* tokens;          // [rows]: ids, or fed_token()
  int32_t* positions;       // [rows]
  int32_t* slots;           // [rows]
  int32_t* kv_lengths;      // [sequences]
  int32_t* query_starts;    // [prefills + 1], counted from the first row after the decodes
  int32_t* sample_rows;     // [samples + scores]
  SampleRequest* requests;  // [samples + scores]
  int32_t* page_table;      // [sequences][page_table_stride]; it comes last
  int page_table_stride;
  size_t bytes;
};

// Fills the arrays, which are in host memory, and `adjustments`, which has room for those of every entry. The samples'
// masks are numbered in order. Returns the most entries that a row of the page table uses.
int write_step(std::span<const BatchEntry> batch, const StepShape& shape, const StepArrays& arrays,
               AdjustmentSlot* adjustments);

}  // namespace stoker::cuda
