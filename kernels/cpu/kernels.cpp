#include "kernels/cpu/kernels.h"

#include <algorithm>
#include <bitset>
#include <cmath>
#include <numeric>

#include "base/units.h"
#include "kernels/cpu/quantize.h"

namespace stoker::cpu {
namespace {

constexpr int kPageTokens = KvLayout::kPageTokens;

int64_t qkv_width(const AttentionLayer& layer) {
  return (layer.heads + 2 * layer.layout.kv_heads) * layer.layout.head_dim;
}

void rotate(float* head, const float* angles, int half) {
  for (int i = 0; i < half; ++i) {
    const float first = head[i];
    const float second = head[half + i];
    head[i] = first * angles[i] - second * angles[half + i];
    head[half + i] = second * angles[i] + first * angles[half + i];
  }
}

// Points a group at the pages of its KV head. Those of FP8 are widened into memory that lasts until the thread's next
// call.
void find_pages(HeadGroup& group, const AttentionLayer& layer, int kv_head, const int32_t* pages) {
  const KvLayout& layout = layer.layout;
  if (!layout.fp8) {
    group.keys = static_cast<const Bf16*>(layer.kv) + layout.keys(0, layer.layer, kv_head);
    group.values = static_cast<const Bf16*>(layer.kv) + layout.values(0, layer.layer, kv_head);
    group.page_elements = layout.page_elements();
    group.pages = pages;
    return;
  }
  thread_local std::vector<Bf16> wide;
  thread_local std::vector<int32_t> table;
  const size_t block = layout.head_elements();
  const int first_page = group.first / kPageTokens;
  table.resize(divide_up(group.length, kPageTokens));
  std::iota(table.begin(), table.end(), -first_page);
  wide.resize(std::max(wide.size(), 2 * block * (table.size() - first_page)));
  const auto* cache = static_cast<const Fp8*>(layer.kv);
  for (size_t page = first_page; page < table.size(); ++page) {
    Bf16* to = &wide[2 * block * table[page]];
    widen({cache + layout.keys(pages[page], layer.layer, kv_head), block}, to);
    widen({cache + layout.values(pages[page], layer.layer, kv_head), block}, to + block);
  }
  group.keys = wide.data();
  group.values = wide.data() + block;
  group.page_elements = 2 * layout.head_elements();
  group.pages = table.data();
}

}  // namespace

std::vector<const Routines*> usable_routines() {
  std::vector<const Routines*> usable;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) usable.push_back(&kAvx512Routines);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) usable.push_back(&kAvx2Routines);
#endif
  usable.push_back(&kBaselineRoutines);
  return usable;
}

void choose_experts(std::span<const float> logits, bool normalized, std::span<ExpertShare> chosen) {
  std::bitset<kMaxExperts> taken;
  for (ExpertShare& choice : chosen) {
    int32_t best = -1;
    for (int32_t expert = 0; expert < std::ssize(logits); ++expert) {
      if (!taken[expert] && (best < 0 || logits[expert] > logits[best])) best = expert;
    }
    taken.set(choice.expert = best);
  }
  const auto weight = [&](size_t expert) { return std::exp(logits[expert] - logits[chosen.front().expert]); };
  float total = 0;
  for (size_t expert = 0; expert < logits.size(); ++expert) total += !normalized || taken[expert] ? weight(expert) : 0;
  for (ExpertShare& choice : chosen) choice.share = weight(choice.expert) / total;
}

template <typename Work>
void Kernels::for_each_row(int64_t rows, Work work) {
  constexpr int64_t kTaskRows = 8;
  pool_.run(static_cast<int>(divide_up(rows, kTaskRows)), [&](int task) {
    for (int64_t row = task * kTaskRows; row < std::min(rows, (task + 1) * kTaskRows); ++row) work(row);
  });
}

// Calls work(first, count) for strips of a product's columns.
template <typename Work>
void Kernels::for_each_strip(int columns, int inner, Work work) {
  // A task's weights stay in the second-level cache while the rows pass, and each thread gets several tasks.
  constexpr int kTaskWeights = 64 * 1024;
  constexpr int kTasksPerThread = 4;
  constexpr int kColumnsPerCacheLine = 16;
  const int wanted = std::min(kTaskWeights / inner, columns / (kTasksPerThread * pool_.threads()));
  const auto width = static_cast<int>(round_up(std::max(wanted, 1), kColumnsPerCacheLine));
  pool_.run(static_cast<int>(divide_up(columns, width)),
            [&](int task) { work(task * width, std::min(width, columns - task * width)); });
}

void Kernels::matmul(const float* input, const Bf16* weights, int rows, int columns, int inner, float* output) {
  for_each_strip(columns, inner, [&](int64_t first, int count) {
    routines_.multiply({input, weights + first * inner, output + first, rows, count, inner, columns});
  });
}

void Kernels::matmul(float* input, const Fp8Matrix& weights, int rows, int columns, int inner, float* output) {
  const size_t width = inner;
  std::vector<float> input_scales(rows);
  for_each_row(rows, [&](int64_t row) { input_scales[row] = quantize_in_place({input + row * inner, width}); });
  for_each_strip(columns, inner, [&](int64_t first, int count) {
    thread_local std::vector<Bf16> wide;
    wide.resize(std::max(wide.size(), count * width));
    widen({weights.values + first * inner, count * width}, wide.data());
    routines_.multiply({input, wide.data(), output + first, rows, count, inner, columns});
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = first; column < first + count; ++column) {
        output[row * columns + column] *= input_scales[row] * weights.scales[column];
      }
    }
  });
}

void Kernels::rms_norm(const float* input, const Bf16* weights, int rows, int width, float epsilon, float* output) {
  for_each_row(rows, [&](int64_t row) {
    routines_.rms_norm(input + row * width, weights, width, epsilon, output + row * width);
  });
}

void Kernels::apply_gate(const float* gate_up, int rows, int intermediate, Activation activation, float* output) {
  for_each_row(rows, [&](int64_t row) {
    const float* gate = gate_up + row * 2 * intermediate;
    routines_.apply_gate(gate, gate + intermediate, intermediate, activation, output + row * intermediate);
  });
}

void Kernels::add(const float* addend, int rows, int width, float* sum) {
  for_each_row(rows, [&](int64_t row) {
    for (int64_t i = row * width; i < (row + 1) * width; ++i) sum[i] += addend[i];
  });
}

void Kernels::rope_angles(std::span<const TokenPlace> places, std::span<const float> frequencies, float scale,
                          float* angles) {
  const int64_t half = std::ssize(frequencies);
  for_each_row(std::ssize(places), [&](int64_t row) {
    for (int64_t i = 0; i < half; ++i) {
      const float angle = static_cast<float>(places[row].position) * frequencies[i];
      angles[2 * row * half + i] = scale * std::cos(angle);
      angles[(2 * row + 1) * half + i] = scale * std::sin(angle);
    }
  });
}

void Kernels::rope_and_store(float* qkv, const float* angles, std::span<const TokenPlace> places,
                             const AttentionLayer& layer) {
  const int head_dim = layer.layout.head_dim;
  const int kv_heads = layer.layout.kv_heads;
  const int64_t width = qkv_width(layer);
  for_each_row(std::ssize(places), [&](int64_t row) {
    float* values = qkv + row * width;
    if (layer.bias != nullptr) {
      for (int i = 0; i < width; ++i) values[i] += to_float(layer.bias[i]);
    }
    for (int head = 0; head < layer.heads + kv_heads; ++head) {
      float* begin = values + head * head_dim;
      const Bf16* norm = head < layer.heads ? layer.q_norm : layer.k_norm;
      if (norm != nullptr) routines_.rms_norm(begin, norm, head_dim, layer.norm_epsilon, begin);
      rotate(begin, angles + row * head_dim, head_dim / 2);
    }
    // The heads of V follow those of K, in the row as in the page.
    const auto [position, pages] = places[row];
    for (int head = 0; head < 2 * kv_heads; ++head) {
      const float* begin = values + (layer.heads + head) * head_dim;
      const int64_t slot =
          layer.layout.keys(pages[position / kPageTokens], layer.layer, head) + position % kPageTokens * head_dim;
      if (layer.layout.fp8) {
        std::transform(begin, begin + head_dim, static_cast<Fp8*>(layer.kv) + slot, to_fp8);
      } else {
        std::transform(begin, begin + head_dim, static_cast<Bf16*>(layer.kv) + slot, to_bf16);
      }
    }
  });
}

void Kernels::attention(const float* qkv, std::span<const TokenPlace> places, const AttentionLayer& layer,
                        float* output) {
  const KvLayout& layout = layer.layout;
  const auto rows = static_cast<int>(places.size());
  const int group = layer.heads / layout.kv_heads;
  // Neighbouring tasks share a KV head, and so the cache.
  pool_.run(layout.kv_heads * rows, [&](int task) {
    const int kv_head = task / rows;
    const int64_t row = task % rows;
    const int64_t first_value = kv_head * group * layout.head_dim;
    HeadGroup heads{.queries = qkv + row * qkv_width(layer) + first_value,
                    .output = output + row * layer.heads * layout.head_dim + first_value,
                    .heads = group,
                    .head_dim = layout.head_dim,
                    .first = std::max(places[row].position + 1 - layer.window, 0),
                    .length = places[row].position + 1};
    find_pages(heads, layer, kv_head, places[row].pages);
    routines_.attend(heads);
  });
}

}  // namespace stoker::cpu
