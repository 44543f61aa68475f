#include "worker/backends/cuda/step.h"

#include <algorithm>

#include "kernels/cuda/gemm/projection.h"
#include "worker/backends/cuda/carver.h"

namespace stoker::cuda {
namespace {

int pages_for(int tokens) { return static_cast<int>(divide_up(tokens, KvLayout::kPageTokens)); }

void write_rows(const BatchEntry& entry, int first_row, const StepArrays& arrays) {
  for (int i = 0; i < entry.count; ++i) {
    const int32_t position = entry.position + i;
    arrays.tokens[first_row + i] = entry.fed_from ? fed_token(*entry.fed_from) : entry.tokens[i];
    arrays.positions[first_row + i] = position;
    arrays.slots[first_row + i] = kv_slot(entry.pages[position / KvLayout::kPageTokens], position);
  }
}

// A padding row reads token 0, attends to nothing and writes no KV.
void write_padding(int row, const StepArrays& arrays) {
  arrays.tokens[row] = 0;
  arrays.positions[row] = 0;
  arrays.slots[row] = kNoSlot;
  arrays.kv_lengths[row] = 0;
}

}  // namespace

StepShape StepShape::of(std::span<const BatchEntry> batch) {
  StepShape shape;
  for (const BatchEntry& entry : batch) {
    shape.rows += entry.count;
    ++(entry.count == 1 ? shape.decodes : shape.prefills);
    if (entry.count != 1) shape.prefill_sizes.push_back({entry.count, entry.position + entry.count});
    shape.samples += entry.sampling ? 1 : 0;
    shape.scores += static_cast<int>(entry.scored.size());
  }
  return shape.only_decodes() ? decoding(row_bucket(shape.rows)) : shape;
}

StepArrays::StepArrays(std::byte* block, const StepShape& shape, int max_context)
    : page_table_stride(pages_for(max_context)) {
  Carver carver(block, alignof(SampleRequest));
  tokens = carver.take<int32_t>(shape.rows);
  positions = carver.take<int32_t>(shape.rows);
  slots = carver.take<int32_t>(shape.rows);
  kv_lengths = carver.take<int32_t>(shape.sequences());
  query_starts = carver.take<int32_t>(shape.prefills + 1);
  sample_rows = carver.take<int32_t>(shape.samples + shape.scores);
  requests = carver.take<SampleRequest>(shape.samples + shape.scores);
  page_table = carver.take<int32_t>(static_cast<size_t>(shape.sequences()) * page_table_stride);
  bytes = carver.used_bytes();
}

int write_step(std::span<const BatchEntry> batch, const StepShape& shape, const StepArrays& arrays,
               AdjustmentSlot* adjustments) {
  int decodes = 0;
  int prefills = 0;
  int samples = 0;
  int next_score = shape.samples;
  int32_t mask_count = 0;
  int32_t adjustment_count = 0;
  int most_pages = 0;
  arrays.query_starts[0] = 0;
  for (const BatchEntry& entry : batch) {
    int sequence = 0;
    int first_row = 0;
    if (entry.count == 1) {
      sequence = first_row = decodes++;
    } else {
      sequence = shape.decodes + prefills;
      first_row = shape.decodes + arrays.query_starts[prefills];
      arrays.query_starts[prefills + 1] = arrays.query_starts[prefills] + entry.count;
      ++prefills;
    }
    write_rows(entry, first_row, arrays);

    const int32_t length = entry.position + entry.count;
    const size_t table_row = static_cast<size_t>(sequence) * arrays.page_table_stride;
    arrays.kv_lengths[sequence] = length;
    std::copy_n(entry.pages.begin(), pages_for(length), arrays.page_table + table_row);
    most_pages = std::max(most_pages, pages_for(length));

    for (int row = first_row; const int32_t token : entry.scored) {
      arrays.sample_rows[next_score] = row++;
      arrays.requests[next_score++] = {.params = {.top_logprobs = entry.scored_top_logprobs}, .given = token};
    }
    if (!entry.sampling) continue;
    arrays.sample_rows[samples] = first_row + entry.count - 1;
    arrays.requests[samples++] = {.params = *entry.sampling,
                                  .position = length - 1,
                                  .first_adjustment = adjustment_count,
                                  .adjustment_count = static_cast<int32_t>(entry.adjustments.size()),
                                  .mask = entry.mask ? mask_count++ : SampleRequest::kNone};
    for (const LogitAdjustment& adjustment : entry.adjustments) adjustments[adjustment_count++] = {adjustment};
  }
  for (int row = decodes; row < shape.decodes; ++row) write_padding(row, arrays);
  return most_pages;
}

}  // namespace stoker::cuda
