#include "tests/kernels/cuda/attention/problem.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <span>

#include "base/units.h"
#include "kernels/reference/layers.h"
#include "tests/kernels/gpu_support.h"
#include "tests/kernels/kv_cache.h"

namespace stoker::testing {
namespace {

constexpr int kPageTokens = KvLayout::kPageTokens;
constexpr int32_t kReservedPages = 1 << 20;
// Rounding the weights and the output to bf16 costs about 0.0025. One wrong key in a thousand costs about 0.03.
constexpr double kTolerance = 0.008;

bool is_poison(Bf16 value) { return value.bits == kBf16Nan.bits; }

}  // namespace

AttentionProblem::AttentionProblem(const Heads& heads, const std::vector<Sequence>& sequences, const Options& options)
    : options_(options),
      sequences_(sequences),
      layout_{kLayers, heads.kv_heads, heads.head_dim, options.fp8},
      heads_(heads.group * heads.kv_heads),
      starts_{options.first_row} {
  for (const Sequence& sequence : sequences) {
    starts_.push_back(starts_.back() + sequence.queries);
    lengths_.push_back(sequence.length);
    table_stride_ = std::max<int>(table_stride_, divide_up(sequence.length, kPageTokens) + 1);
  }
  fill_pages();
  fill_queries();
  device_starts_ = cuda::to_device(starts_);
  device_lengths_ = cuda::to_device(lengths_);
  device_table_ = cuda::to_device(table_);
  device_kv_ = cuda::to_device(as_cache(kv_, layout_));
  if (layout_.fp8) {
    kv_ = from_cache(cuda::to_host(device_kv_), layout_);
    widened_ = cuda::DeviceBuffer<Bf16>(options.widened_pages * layout_.widened().page_elements());
  }
  device_queries_ = cuda::to_device(queries_);
  device_output_ = cuda::to_device(std::vector<Bf16>((starts_.back() + 1) * row_elements(), kBf16Nan));
}

void AttentionProblem::fill_pages() {
  size_t pages = 0;
  for (const int32_t length : lengths_) pages += divide_up(length, kPageTokens);
  std::vector<int32_t> unused(pages);
  std::iota(unused.begin(), unused.end(), 0);
  std::shuffle(unused.begin(), unused.end(), std::mt19937(pages));
  kv_.assign(std::max<size_t>(pages, 1) * layout_.page_elements(), kBf16Nan);
  table_.assign(lengths_.size() * table_stride_, kReservedPages - 1);

  for (size_t sequence = 0; sequence < lengths_.size(); ++sequence) {
    for (int position = 0; position < lengths_[sequence]; position += kPageTokens) {
      const int32_t page = unused.back();
      unused.pop_back();
      table_[sequence * table_stride_ + position / kPageTokens] = page;
      const int tokens = std::min(lengths_[sequence] - position, kPageTokens);
      for (int head = 0; head < layout_.kv_heads; ++head) {
        for (const int64_t at :
             {layout_.keys(page, options_.layer, head), layout_.values(page, options_.layer, head)}) {
          std::ranges::copy(random_bf16(tokens * layout_.head_dim, at), &kv_[at]);
        }
      }
    }
  }
}

void AttentionProblem::fill_queries() {
  queries_.assign(starts_.back() * query_stride(), kBf16Nan);
  for (int row = starts_.front(); row < starts_.back(); ++row) {
    std::ranges::copy(random_bf16(row_elements(), 2 * row + 1, options_.query_deviation),
                      &queries_[row * query_stride()]);
  }
}

PagedAttention AttentionProblem::make_attention(AttentionPath path) const {
  return PagedAttention({layout_, device_kv_.data(), kReservedPages, widened_.data(), options_.widened_pages}, heads_,
                        path);
}

AttentionBatch AttentionProblem::batch() const {
  return {.sequences = static_cast<int>(lengths_.size()),
          .queries = device_queries_.data(),
          .query_stride = query_stride(),
          .output = device_output_.data(),
          .kv_lengths = device_lengths_.data(),
          .page_table = device_table_.data(),
          .page_table_stride = table_stride_,
          .window = options_.window};
}

std::vector<PrefillGroup> AttentionProblem::plan(const PagedAttention& attention) const {
  return attention.plan_prefill(sequences_, workspace_.data());
}

void AttentionProblem::prefill(const PagedAttention& attention, cudaStream_t stream) const {
  cuda::check(cudaMemsetAsync(workspace_.data(), 0xff, workspace_.bytes(), stream), "fill the workspace with NaN");
  if (layout_.fp8) cuda::check(cudaMemsetAsync(widened_.data(), 0xff, widened_.bytes(), stream), "fill pages with NaN");
  attention.prefill(batch(), device_starts_.data(), starts_.back(), options_.layer, plan(attention), stream);
}

void AttentionProblem::decode(const PagedAttention& attention, cudaStream_t stream) const {
  attention.decode(batch(), options_.layer, stream);
}

void AttentionProblem::set_lengths(const std::vector<int32_t>& lengths) {
  lengths_ = lengths;
  cuda::copy_and_wait(device_lengths_.data(), lengths_.data(), device_lengths_.bytes());
}

std::vector<Bf16> AttentionProblem::take_output() const {
  std::vector<Bf16> output = cuda::to_host(device_output_);
  const std::vector<Bf16> poison(output.size(), kBf16Nan);
  cuda::copy_and_wait(device_output_.data(), poison.data(), device_output_.bytes());
  return output;
}

std::vector<float> AttentionProblem::expected(size_t sequence) const {
  std::vector<Bf16> queries;
  for (int row = starts_[sequence]; row < starts_[sequence + 1]; ++row) {
    const Bf16* first = &queries_[row * query_stride()];
    queries.insert(queries.end(), first, first + row_elements());
  }
  if (lengths_[sequence] == 0) return std::vector<float>(queries.size());
  const int position = lengths_[sequence] - (starts_[sequence + 1] - starts_[sequence]);
  const reference::SequenceCache cache{layout_, options_.layer,
                                       std::span(table_).subspan(sequence * table_stride_, table_stride_)};
  return reference::attention(reference::to_floats(queries), heads_, position, cache, kv_, options_.window);
}

::testing::AssertionResult AttentionProblem::is_right(const std::vector<Bf16>& output) const {
  if (!std::all_of(output.begin(), output.begin() + starts_.front() * row_elements(), is_poison) ||
      !std::all_of(output.end() - row_elements(), output.end(), is_poison)) {
    return ::testing::AssertionFailure() << "a row outside the batch was written";
  }
  for (size_t sequence = 0; sequence < lengths_.size(); ++sequence) {
    const std::vector<float> wanted = expected(sequence);
    for (size_t at = 0; at < wanted.size(); at += layout_.head_dim) {
      const auto head = std::span(output).subspan(starts_[sequence] * row_elements() + at, layout_.head_dim);
      if (lengths_[sequence] == 0 && std::ranges::all_of(head, [](Bf16 value) { return value.bits == 0; })) continue;
      const double error = relative_error(head, std::span(wanted).subspan(at, layout_.head_dim));
      if (error > kTolerance) {
        return ::testing::AssertionFailure()
               << "sequence " << sequence << " of length " << lengths_[sequence] << ", query " << at / row_elements()
               << ", head " << at / layout_.head_dim % heads_ << " is off by " << error << ": it begins with "
               << to_float(head[0]) << ", not " << wanted[at];
      }
    }
  }
  return ::testing::AssertionSuccess();
}

}  // namespace stoker::testing
