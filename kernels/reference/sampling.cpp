#include "kernels/reference/sampling.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

namespace stoker::reference {
namespace {

constexpr double kDropped = -std::numeric_limits<double>::infinity();

bool all_finite(std::span<const float> logits) {
  return std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); });
}

// Largest first, and the lower token id first among equals.
std::vector<int32_t> ranking(const std::vector<double>& values) {
  std::vector<int32_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int32_t token) { return std::pair(-values[token], token); });
  return order;
}

double log_sum_exp(const std::vector<double>& values) {
  const double largest = std::ranges::max(values);
  double sum = 0;
  for (const double value : values) sum += std::exp(value - largest);
  return largest + std::log(sum);
}

void drop_below(std::vector<double>& scores, double threshold) {
  std::ranges::replace_if(scores, [&](double score) { return score < threshold; }, kDropped);
}

void apply_filters(std::vector<double>& scores, const SamplingParams& params) {
  const std::vector<int32_t> order = ranking(scores);
  if (params.top_k > 0 && params.top_k < std::ssize(scores)) drop_below(scores, scores[order[params.top_k - 1]]);
  if (params.top_p < 1) {
    const double log_total = log_sum_exp(scores);
    double mass = 0;
    for (const int32_t token : order) {
      mass += std::exp(scores[token] - log_total);
      if (mass < params.top_p) continue;
      drop_below(scores, scores[token]);
      break;
    }
  }
  if (params.min_p > 0) drop_below(scores, scores[order.front()] + std::log(double{params.min_p}));
}

}  // namespace

std::vector<double> sampling_scores(std::span<const float> logits, const SamplingParams& params,
                                    std::span<const LogitAdjustment> adjustments, int32_t position,
                                    std::span<const uint32_t> mask) {
  std::vector<double> scores(logits.begin(), logits.end());
  for (const auto& [token, repetition, bias] : adjustments) {
    const float logit = logits[token];
    scores[token] = (logit > 0 ? logit / repetition : logit * repetition) + bias;
  }
  for (int32_t token = 0; token < std::ssize(scores) && !mask.empty(); ++token) {
    if (!mask_allows(mask.data(), token)) scores[token] = kDropped;
  }
  if (params.temperature == 0) return scores;

  for (double& score : scores) score /= params.temperature;
  apply_filters(scores, params);
  for (int32_t token = 0; token < std::ssize(scores); ++token) {
    scores[token] -= std::log(-std::log(double{sampling_uniform(params.seed, position, token)}));
  }
  return scores;
}

Sample sample(std::span<const float> logits, const SamplingParams& params, std::span<const LogitAdjustment> adjustments,
              int32_t position, std::span<const uint32_t> mask) {
  if (!all_finite(logits)) return score(logits, 0, 0);
  const std::vector<double> scores = sampling_scores(logits, params, adjustments, position, mask);
  return score(logits, static_cast<int32_t>(std::ranges::max_element(scores) - scores.begin()), params.top_logprobs);
}

Sample score(std::span<const float> logits, int32_t token, int32_t top_logprobs) {
  Sample result;
  if (!all_finite(logits)) {
    result.chosen.logprob = std::numeric_limits<float>::quiet_NaN();
    return result;
  }
  const std::vector<double> given(logits.begin(), logits.end());
  const double log_total = log_sum_exp(given);
  const auto with_logprob = [&](int32_t id) { return TokenLogprob{id, static_cast<float>(given[id] - log_total)}; };

  result.chosen = with_logprob(token);
  result.top_count = std::min(top_logprobs, static_cast<int32_t>(logits.size()));
  if (result.top_count > 0) {
    const std::vector<int32_t> order = ranking(given);
    std::transform(order.begin(), order.begin() + result.top_count, result.top.begin(), with_logprob);
  }
  return result;
}

}  // namespace stoker::reference
