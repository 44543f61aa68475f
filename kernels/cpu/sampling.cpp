#include "kernels/cpu/sampling.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <vector>

namespace stoker::cpu {
namespace {

// The noise spans less than this, so a token whose score is further below the best cannot win.
constexpr double kNoiseSpan = 20;

// The sum of exp((logit - largest) / temperature) over the logits from `floor` up.
double mass_above(std::span<const float> logits, float floor, float largest, float temperature) {
  double mass = 0;
  for (const float logit : logits) {
    if (logit >= floor) mass += std::exp((logit - largest) / temperature);
  }
  return mass;
}

// The smallest logit that survives the filters and can win. Only the logits that can win are sorted.
double lowest_candidate(std::span<const float> logits, float largest, const SamplingParams& params) {
  const double temperature = params.temperature;
  const double reach = std::min(kNoiseSpan, -std::log(double{params.min_p}));
  const double floor = largest - reach * temperature;
  const bool by_rank = params.top_k > 0 && params.top_k < std::ssize(logits);
  if (!by_rank && params.top_p >= 1) return floor;

  std::vector<float> ranked(logits.begin(), logits.end());
  float rank_floor = std::numeric_limits<float>::lowest();
  if (by_rank) {
    std::ranges::nth_element(ranked, ranked.begin() + params.top_k - 1, std::greater());
    rank_floor = ranked[params.top_k - 1];
  }
  const double lowest = std::max<double>(floor, rank_floor);
  if (params.top_p >= 1) return lowest;

  double wanted_mass = params.top_p * mass_above(logits, rank_floor, largest, params.temperature);
  std::erase_if(ranked, [&](float logit) { return logit < lowest; });
  std::ranges::make_heap(ranked);
  for (; !ranked.empty(); ranked.pop_back()) {
    std::ranges::pop_heap(ranked);
    wanted_mass -= std::exp((ranked.back() - largest) / params.temperature);
    if (wanted_mass <= 0) return ranked.back();
  }
  return lowest;
}

int32_t choose(std::span<const float> logits, const SamplingParams& params, int32_t position) {
  auto chosen = static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin());
  const float largest = logits[chosen];
  if (params.temperature == 0 || !std::isfinite(largest)) return chosen;

  const double lowest = lowest_candidate(logits, largest, params);
  double best = -std::numeric_limits<double>::infinity();
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] < lowest) continue;
    const double noise = -std::log(-std::log(double{sampling_uniform(params.seed, position, token)}));
    const double score = (double{logits[token]} - largest) / params.temperature + noise;
    if (score <= best) continue;
    best = score;
    chosen = token;
  }
  return chosen;
}

// Fills `top` with the largest logits, by insertion.
void find_largest(std::span<const float> logits, std::span<TokenLogprob> top) {
  if (top.empty()) return;
  std::ranges::fill(top, TokenLogprob{0, -std::numeric_limits<float>::infinity()});
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] <= top.back().logprob) continue;
    const auto place = std::ranges::upper_bound(top, logits[token], std::greater(), &TokenLogprob::logprob);
    top.back() = {token, logits[token]};
    std::rotate(place, top.end() - 1, top.end());
  }
}

bool all_finite(std::span<const float> logits) {
  return std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); });
}

}  // namespace

Sample sample(std::span<const float> logits, const SamplingParams& params, std::span<const LogitAdjustment> adjustments,
              int32_t position, std::span<const uint32_t> mask) {
  std::vector<float> adjusted(logits.begin(), logits.end());
  for (const auto& [token, repetition, bias] : adjustments) {
    const float logit = logits[token];
    adjusted[token] = (logit > 0 ? logit / repetition : logit * repetition) + bias;
  }
  for (int32_t token = 0; token < std::ssize(logits) && !mask.empty(); ++token) {
    if (!mask_allows(mask.data(), token)) adjusted[token] = -std::numeric_limits<float>::infinity();
  }
  return score(logits, all_finite(logits) ? choose(adjusted, params, position) : 0, params.top_logprobs);
}

Sample score(std::span<const float> logits, int32_t token, int32_t top_logprobs) {
  if (!all_finite(logits)) return {.chosen = {0, std::numeric_limits<float>::quiet_NaN()}};
  const float largest = std::ranges::max(logits);
  const double log_total = largest + std::log(mass_above(logits, std::numeric_limits<float>::lowest(), largest, 1));
  Sample result{.chosen = {token, static_cast<float>(logits[token] - log_total)},
                .top_count = std::min(top_logprobs, static_cast<int32_t>(logits.size()))};
  const std::span<TokenLogprob> top = std::span(result.top).first(result.top_count);
  find_largest(logits, top);
  for (TokenLogprob& entry : top) entry.logprob = static_cast<float>(entry.logprob - log_total);
  return result;
}

}  // namespace stoker::cpu
