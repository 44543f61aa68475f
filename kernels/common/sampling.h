#pragma once

#include <array>
#include <cstdint>

// What sampling means, on every back end. From the logits at one position:
//
//   1. Log-probabilities are the log-softmax of the logits as the model gave them.
//   2. Each LogitAdjustment is applied. If there is a mask, the tokens that it does not allow are dropped.
//   3. With temperature 0 the largest logit wins. Ties go to the lowest token id, here and below.
//   4. Otherwise the logits are divided by the temperature, and top_k, top_p and min_p each drop tokens, in that
//      order and as in `transformers`. Tokens that tie with the last one kept are kept.
//   5. Of those left, the largest `logit - log(-log(sampling_uniform(seed, position, token)))` wins.
//
// So the randomness depends only on seed and position, never on the batch or on which process runs the step.
// If step 2 leaves no token, the result is token 0.

namespace stoker {

inline constexpr int kMaxTopLogprobs = 20;

struct SamplingParams {
  uint64_t seed = 0;
  float temperature = 0;
  float top_p = 1;
  float min_p = 0;
  int32_t top_k = 0;         // 0 keeps all
  int32_t top_logprobs = 0;  // how many of the likeliest tokens to report, at most kMaxTopLogprobs
};

// logit = (logit > 0 ? logit / repetition : logit * repetition) + bias. A token has at most one adjustment.
struct LogitAdjustment {
  int32_t token = 0;
  float repetition = 1;
  float bias = 0;  // may be minus infinity
};

// A mask has a bit for each token, set if the token is allowed: bit `token % 32` of word `token / 32`.
constexpr int mask_words(int vocab) { return (vocab + 31) / 32; }
constexpr bool mask_allows(const uint32_t* mask, int32_t token) { return (mask[token / 32] >> token % 32 & 1) != 0; }

struct TokenLogprob {
  int32_t token = 0;
  float logprob = 0;
};

struct Sample {
  TokenLogprob chosen;  // the log-probability is NaN if the logits were not finite
  int32_t top_count = 0;
  std::array<TokenLogprob, kMaxTopLogprobs> top{};  // likeliest first
};

// The finaliser of SplitMix64.
constexpr uint64_t mix_bits(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// A number strictly between 0 and 1. `position` is that of the last input token.
constexpr float sampling_uniform(uint64_t seed, int32_t position, int32_t token) {
  const uint64_t counter = (static_cast<uint64_t>(position) << 32) | static_cast<uint32_t>(token);
  const uint64_t bits = mix_bits(mix_bits(seed) + 0x9e3779b97f4a7c15 * (counter + 1));
  return (static_cast<float>(bits >> 41) + 0.5F) * 0x1p-23F;
}

}  // namespace stoker
