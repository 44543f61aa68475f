#include <algorithm>
#include <random>
#include <set>

#include "base/format.h"
#include "kernels/cuda/attention/attention.h"
#include "kernels/reference/layers.h"
#include "tools/bench/kernels/cases.h"

namespace stoker::bench {
namespace {

// Those of Llama-3.2-1B and Llama-3.1-8B.
constexpr int kHeads = 32;
constexpr int kKvHeads = 8;
constexpr int kHeadDims[] = {64, 128};

constexpr int kPrefillTokens = 16384;

struct Shape {
  int sequences;
  int queries;  // of each sequence; one is decode
  int length;   // a whole number of pages
  int head_dim;

  int rows() const { return sequences * queries; }
  int sequence_pages() const { return length / KvLayout::kPageTokens; }
  int row_elements() const { return kHeads * head_dim; }
  int qkv_elements() const { return (kHeads + 2 * kKvHeads) * head_dim; }
  double kv_bytes() const { return 2.0 * sequences * length * kKvHeads * head_dim * sizeof(Bf16); }
};

std::vector<int32_t> multiples(int count, int step) {
  std::vector<int32_t> values(count);
  for (int i = 0; i < count; ++i) values[i] = i * step;
  return values;
}

std::vector<int32_t> shuffled_pages(int count) {
  std::vector<int32_t> pages = multiples(count, 1);
  std::shuffle(pages.begin(), pages.end(), std::mt19937(count));
  return pages;
}

// A batch on the GPU as a model has it: queries in a fused QKV buffer, and shuffled pages of several layers.
class Batch {
 public:
  Batch(const Shape& shape, int layers)
      : shape_(shape),
        layout_{layers, kKvHeads, shape.head_dim},
        pages_(shuffled_pages(shape.sequences * shape.sequence_pages())),
        table_(cuda::to_device(pages_)),
        starts_(cuda::to_device(multiples(shape.sequences + 1, shape.queries))),
        lengths_(cuda::to_device(std::vector<int32_t>(shape.sequences, shape.length))),
        kv_(random_values(pages_.size() * layout_.page_elements(), 1)),
        qkv_(random_values(shape.rows() * shape.qkv_elements(), 2)),
        output_(poisoned_values(shape.rows() * shape.row_elements())),
        attention_({layout_, kv_.data(), static_cast<int32_t>(pages_.size())}, kHeads),
        plan_(attention_.plan_prefill(
            std::vector<attention::PrefillSequence>(shape.sequences, {shape.queries, shape.length}),
            workspace_.data())) {}

  void enqueue(int layer, cudaStream_t stream) const {
    const AttentionBatch batch{.sequences = shape_.sequences,
                               .queries = qkv_.data(),
                               .query_stride = shape_.qkv_elements(),
                               .output = output_.data(),
                               .kv_lengths = lengths_.data(),
                               .page_table = table_.data(),
                               .page_table_stride = shape_.sequence_pages()};
    if (shape_.queries == 1) return attention_.decode(batch, layer, stream);
    attention_.prefill(batch, starts_.data(), shape_.rows(), layer, plan_, stream);
  }

  std::vector<float> actual(int row) const { return floats_at(output_.data() + row * shape_.row_elements()); }

  std::vector<float> expected(int row, int layer) const {
    const int position = shape_.length - shape_.queries + row % shape_.queries;
    const std::vector<int32_t> pages = multiples(position / KvLayout::kPageTokens + 1, 1);
    const KvLayout one_layer{1, kKvHeads, shape_.head_dim};
    std::vector<Bf16> kv(pages.size() * one_layer.page_elements());
    for (const int32_t page : pages) {
      const int32_t source = pages_[row / shape_.queries * shape_.sequence_pages() + page];
      cuda::copy_and_wait(&kv[one_layer.keys(page, 0, 0)], kv_.data() + layout_.keys(source, layer, 0),
                          one_layer.page_bytes());
    }
    return reference::attention(floats_at(qkv_.data() + row * shape_.qkv_elements()), kHeads, position,
                                {one_layer, 0, pages}, kv);
  }

 private:
  std::vector<float> floats_at(const Bf16* row) const {
    return reference::to_floats(cuda::to_host(row, shape_.row_elements()));
  }

  Shape shape_;
  KvLayout layout_;
  std::vector<int32_t> pages_;
  cuda::DeviceBuffer<int32_t> table_;
  cuda::DeviceBuffer<int32_t> starts_;
  cuda::DeviceBuffer<int32_t> lengths_;
  cuda::DeviceBuffer<Bf16> kv_;
  cuda::DeviceBuffer<Bf16> qkv_;
  cuda::DeviceBuffer<Bf16> output_;
  cuda::DeviceBuffer<std::byte> workspace_{attention::kSplitWorkspaceBytes};
  PagedAttention attention_;
  std::vector<PrefillGroup> plan_;
};

Result measure(const Shape& shape, const cuda::Stream& stream) {
  const double mean_keys = shape.length - (shape.queries - 1) / 2.0;
  Result result{.kind = shape.queries == 1 ? "decode" : "prefill",
                .name = formatted("head {}, {} x {}", shape.head_dim, shape.sequences, shape.length),
                .shape = {{"sequences", shape.sequences},
                          {"queries", shape.queries},
                          {"length", shape.length},
                          {"heads", kHeads},
                          {"kv_heads", kKvHeads},
                          {"head_dim", shape.head_dim}},
                .flops = 4 * mean_keys * shape.rows() * shape.row_elements(),
                .bytes = shape.kv_bytes() + 2.0 * shape.rows() * shape.row_elements() * sizeof(Bf16),
                .copies = copies_to_defeat_l2(shape.kv_bytes())};
  const Batch batch(shape, result.copies);

  // The reference is too slow for every row of these sizes; the tests compare every row of smaller ones.
  const int layer = result.copies - 1;
  batch.enqueue(layer, stream);
  for (const int row : std::set{shape.rows() / 7, shape.rows() - 1}) {
    result.error =
        std::max(result.error.value_or(0), checked_error(result, batch.actual(row), batch.expected(row, layer)));
  }
  result.timing = time_in_turn(stream, result.copies, [&](int copy) { batch.enqueue(copy, stream); });
  return result;
}

}  // namespace

std::vector<Result> measure_prefill(const cuda::Stream& stream) {
  std::vector<Result> results;
  for (const int head_dim : kHeadDims) {
    for (int length = 1024; length <= kPrefillTokens; length *= 4) {
      results.push_back(measure({kPrefillTokens / length, length, length, head_dim}, stream));
    }
  }
  return results;
}

std::vector<Result> measure_chunks(const cuda::Stream& stream) {
  std::vector<Result> results;
  for (const int head_dim : kHeadDims) {
    for (const auto& [queries, length] : {std::pair{32, 1024}, {32, 32768}, {128, 16384}, {320, 16384}}) {
      Result& result = results.emplace_back(measure({1, queries, length, head_dim}, stream));
      result.kind = "chunk";
      result.name = formatted("head {}, the last {} of {}", head_dim, queries, length);
    }
  }
  return results;
}

std::vector<Result> measure_decode(const cuda::Stream& stream) {
  std::vector<Result> results;
  for (const int head_dim : kHeadDims) {
    for (const auto& [sequences, length] : {std::pair{1, 1024}, {1, 32768}, {64, 4096}, {128, 256}}) {
      results.push_back(measure({sequences, 1, length, head_dim}, stream));
    }
  }
  return results;
}

}  // namespace stoker::bench
