#include "kernels/reference/layers.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <numeric>

#include "kernels/common/fp8.h"

namespace stoker::reference {
namespace {

double dot(const float* left, const Bf16* right, size_t count) {
  double sum = 0;
  for (size_t i = 0; i < count; ++i) sum += double{left[i]} * to_float(right[i]);
  return sum;
}

// Where a token's key for one head begins. Its value is that of head kv_heads + head.
int64_t slot(const SequenceCache& cache, int head, int position) {
  const int page = cache.pages[position / KvLayout::kPageTokens];
  return cache.layout.keys(page, cache.layer, head) + int64_t{position % KvLayout::kPageTokens} * cache.layout.head_dim;
}

void rotate(std::span<float> head, int position, std::span<const float> frequencies) {
  const size_t half = frequencies.size();
  for (size_t i = 0; i < half; ++i) {
    const double angle = static_cast<float>(position) * frequencies[i];
    const double first = head[i];
    const double second = head[half + i];
    head[i] = static_cast<float>(first * std::cos(angle) - second * std::sin(angle));
    head[half + i] = static_cast<float>(second * std::cos(angle) + first * std::sin(angle));
  }
}

std::vector<double> attend(const float* query, int kv_head, int first, int length, const SequenceCache& cache,
                           const Bf16* kv) {
  const int head_dim = cache.layout.head_dim;
  std::vector<double> weights(length, -INFINITY);
  for (int token = first; token < length; ++token) {
    weights[token] = dot(query, kv + slot(cache, kv_head, token), head_dim) / std::sqrt(head_dim);
  }
  const double largest = std::ranges::max(weights);
  double total = 0;
  for (double& weight : weights) total += weight = std::exp(weight - largest);

  std::vector<double> result(head_dim);
  for (int token = first; token < length; ++token) {
    const Bf16* value = kv + slot(cache, cache.layout.kv_heads + kv_head, token);
    const double share = weights[token] / total;
    for (int i = 0; i < head_dim; ++i) result[i] += share * to_float(value[i]);
  }
  return result;
}

}  // namespace

std::vector<float> to_floats(std::span<const Bf16> values) {
  std::vector<float> result(values.size());
  std::ranges::transform(values, result.begin(), to_float);
  return result;
}

std::vector<Bf16> to_bf16s(std::span<const float> values) {
  std::vector<Bf16> result(values.size());
  std::ranges::transform(values, result.begin(), to_bf16);
  return result;
}

std::vector<float> matmul(std::span<const float> input, std::span<const Bf16> weights, int inner) {
  std::vector<float> result;
  for (size_t row = 0; row < input.size(); row += inner) {
    for (size_t column = 0; column < weights.size(); column += inner) {
      result.push_back(static_cast<float>(dot(&input[row], &weights[column], inner)));
    }
  }
  return result;
}

std::vector<float> round_to_fp8(std::span<const float> rows, int width) {
  std::vector<float> result;
  for (size_t start = 0; start < rows.size(); start += width) {
    const std::span<const float> row = rows.subspan(start, width);
    float largest = 0;
    for (const float number : row) largest = std::max(largest, std::abs(number));
    const float scale = fp8_scale(largest);
    for (const float number : row) {
      const float scaled = number * (1 / scale);
      const float spacing = std::ldexp(1.0F, std::max(std::ilogb(scaled), -6) - 3);
      result.push_back(std::nearbyint(scaled / spacing) * spacing * scale);
    }
  }
  return result;
}

std::vector<float> fp8_matmul(std::span<const float> input, std::span<const Bf16> weights, int inner) {
  const std::vector<float> left = round_to_fp8(input, inner);
  const std::vector<float> right = round_to_fp8(to_floats(weights), inner);
  const auto multiply = [](double a, double b) { return a * b; };
  std::vector<float> result;
  for (auto row = left.begin(); row != left.end(); row += inner) {
    for (auto column = right.begin(); column != right.end(); column += inner) {
      result.push_back(static_cast<float>(std::inner_product(row, row + inner, column, 0.0, std::plus(), multiply)));
    }
  }
  return result;
}

std::vector<float> rms_norm(std::span<const float> input, std::span<const Bf16> weights, float epsilon) {
  const size_t width = weights.size();
  std::vector<float> result;
  for (size_t row = 0; row < input.size(); row += width) {
    double squares = 0;
    for (const double value : input.subspan(row, width)) squares += value * value;
    const double scale = 1 / std::sqrt(squares / static_cast<double>(width) + epsilon);
    for (size_t i = 0; i < width; ++i) {
      result.push_back(static_cast<float>(input[row + i] * scale * to_float(weights[i])));
    }
  }
  return result;
}

std::vector<float> apply_gate(std::span<const float> gate_up, int intermediate, Activation activation) {
  std::vector<float> result;
  for (size_t row = 0; row < gate_up.size(); row += 2 * intermediate) {
    for (int i = 0; i < intermediate; ++i) {
      const double gate = gate_up[row + i];
      const double opening =
          activation == Activation::kSilu
              ? 1 / (1 + std::exp(-gate))
              : (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * gate * gate * gate))) / 2;
      result.push_back(static_cast<float>(gate * opening * gate_up[row + intermediate + i]));
    }
  }
  return result;
}

std::vector<ExpertShare> choose_experts(std::span<const float> logits, int count, bool normalized) {
  std::vector<int32_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int32_t expert) { return logits[expert]; });
  const auto weight = [&](int32_t expert) { return std::exp(double{logits[expert]} - logits[order.front()]); };
  double total = 0;
  for (const int32_t expert : std::span(order).first(normalized ? count : order.size())) total += weight(expert);
  std::vector<ExpertShare> chosen(count);
  for (int i = 0; i < count; ++i) chosen[i] = {order[i], static_cast<float>(weight(order[i]) / total)};
  return chosen;
}

std::vector<float> rope_and_store(std::span<const float> qkv, int position, const RopeParams& params,
                                  const SequenceCache& cache, std::span<Bf16> kv) {
  const int head_dim = cache.layout.head_dim;
  const int rotated_heads = params.heads + cache.layout.kv_heads;
  std::vector<float> queries;
  for (; !qkv.empty(); ++position) {
    for (int head = 0; head < rotated_heads + cache.layout.kv_heads; ++head) {
      std::vector<float> values(qkv.begin(), qkv.begin() + head_dim);
      qkv = qkv.subspan(head_dim);
      for (int i = 0; i < head_dim && !params.bias.empty(); ++i)
        values[i] += to_float(params.bias[head * head_dim + i]);
      if (head < rotated_heads) {
        const std::span<const Bf16> norm = head < params.heads ? params.q_norm : params.k_norm;
        if (!norm.empty()) values = rms_norm(values, norm, params.norm_epsilon);
        rotate(values, position, params.frequencies);
      }
      if (head < params.heads) {
        queries.insert(queries.end(), values.begin(), values.end());
      } else {
        std::ranges::transform(values, &kv[slot(cache, head - params.heads, position)], to_bf16);
      }
    }
  }
  return queries;
}

std::vector<float> attention(std::span<const float> queries, int heads, int position, const SequenceCache& cache,
                             std::span<const Bf16> kv, int window) {
  const int group = heads / cache.layout.kv_heads;
  std::vector<float> result;
  for (; result.size() < queries.size(); ++position) {
    for (int head = 0; head < heads; ++head) {
      const std::vector<double> mixed = attend(&queries[result.size()], head / group,
                                               std::max(position + 1 - window, 0), position + 1, cache, kv.data());
      result.insert(result.end(), mixed.begin(), mixed.end());
    }
  }
  return result;
}

}  // namespace stoker::reference
