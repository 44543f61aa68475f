#include "kernels/cpu/sampling.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "kernels/reference/sampling.h"

namespace stoker {
namespace {

std::vector<float> logits_for(std::vector<float> probabilities) {
  for (float& value : probabilities) value = std::log(value) + 3;
  return probabilities;
}

std::vector<int> survivors(const std::vector<float>& probabilities, const SamplingParams& params) {
  const std::vector<double> scores = reference::sampling_scores(logits_for(probabilities), params, {}, 0);
  std::vector<int> tokens;
  for (int token = 0; token < std::ssize(scores); ++token) {
    if (std::isfinite(scores[token])) tokens.push_back(token);
  }
  return tokens;
}

TEST(ReferenceSampling, FiltersApplyInOrderAndKeepTies) {
  const std::vector<float> probabilities{0.1F, 0.4F, 0.05F, 0.1F, 0.35F};
  EXPECT_EQ(survivors(probabilities, {.temperature = 1, .top_k = 2}), (std::vector{1, 4}));
  EXPECT_EQ(survivors(probabilities, {.temperature = 1, .top_k = 3}), (std::vector{0, 1, 3, 4}));
  EXPECT_EQ(survivors(probabilities, {.temperature = 1, .top_p = 0}), (std::vector{1}));
  EXPECT_EQ(survivors(probabilities, {.temperature = 1, .top_p = 0.5F}), (std::vector{1, 4}));
  EXPECT_EQ(survivors(probabilities, {.temperature = 1, .top_p = 0.5F, .top_k = 2}), (std::vector{1}));
  EXPECT_EQ(survivors(probabilities, {.temperature = 1, .min_p = 0.2F}), (std::vector{0, 1, 3, 4}));
  EXPECT_EQ(survivors(probabilities, {.temperature = 0.5F, .min_p = 0.2F}), (std::vector{1, 4}));
}

TEST(ReferenceSampling, FiltersSeeOnlyWhatTheMaskAllowsAndLogprobsSeeAll) {
  std::vector<float> probabilities(40, 0.01F);
  probabilities[1] = 0.58F;
  probabilities[33] = 0.04F;
  const std::vector<uint32_t> tokens_2_and_33{4, 2};
  const Sample sample = reference::sample(logits_for(probabilities), {.temperature = 1, .top_k = 1, .top_logprobs = 1},
                                          {}, 0, tokens_2_and_33);
  EXPECT_EQ(sample.chosen.token, 33);
  EXPECT_NEAR(sample.chosen.logprob, std::log(0.04), 1e-5);
  EXPECT_EQ(sample.top[0].token, 1);
}

TEST(CpuSampling, DrawsTokensAsOftenAsTheirProbability) {
  constexpr int kDraws = 20'000;
  const std::vector<float> probabilities{0.5F, 0.02F, 0.3F, 0.18F};
  const std::vector<float> logits = logits_for(probabilities);
  std::vector<double> shares(logits.size());
  for (int position = 0; position < kDraws; ++position) {
    shares[cpu::sample(logits, {.seed = 7, .temperature = 1}, {}, position).chosen.token] += 1.0 / kDraws;
  }
  for (size_t token = 0; token < shares.size(); ++token) EXPECT_NEAR(shares[token], probabilities[token], 0.012);
}

TEST(CpuSampling, MatchesTheReferenceUnderRandomSettings) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): runs must repeat
  const auto pick = [&](std::initializer_list<float> choices) { return choices.begin()[random() % choices.size()]; };
  for (int position = 0; position < 1500; ++position) {
    std::vector<float> logits(static_cast<size_t>(pick({3, 40, 300})));
    std::normal_distribution<float> normal(0, pick({2, 10, 60}));
    for (float& logit : logits) logit = std::round(normal(random)) / 4;  // with many ties
    const SamplingParams params{.seed = random(),
                                .temperature = pick({0, 1e-6F, 0.7F, 1, 2}),
                                .top_p = pick({1, 1, 0.93F, 0.31F, 0}),
                                .min_p = pick({0, 0, 0.05F, 1}),
                                .top_k = static_cast<int32_t>(pick({0, 0, 1, 7, 1000})),
                                .top_logprobs = static_cast<int32_t>(pick({0, 1, kMaxTopLogprobs}))};
    const std::vector<LogitAdjustment> adjustments{{0, pick({1, 1.3F}), pick({0, 4, -INFINITY})}, {2, 0.5F, 0}};
    std::vector<uint32_t> mask(position % 3 == 0 ? mask_words(static_cast<int>(logits.size())) : 0);
    for (uint32_t& word : mask) word = position % 2 == 0 ? random() : 1U << random() % 32;

    const Sample ours = cpu::sample(logits, params, adjustments, position, mask);
    const Sample expected = reference::sample(logits, params, adjustments, position, mask);
    ASSERT_EQ(ours.chosen.token, expected.chosen.token) << "in trial " << position;
    ASSERT_NEAR(ours.chosen.logprob, expected.chosen.logprob, 1e-5);
    ASSERT_EQ(ours.top_count, expected.top_count);
    for (int i = 0; i < ours.top_count; ++i) {
      ASSERT_EQ(ours.top[i].token, expected.top[i].token);
      ASSERT_NEAR(ours.top[i].logprob, expected.top[i].logprob, 1e-5);
    }
  }
}

TEST(CpuSampling, ALogitThatIsNotFiniteGivesANanLogprob) {
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    EXPECT_TRUE(std::isnan(cpu::sample(std::vector{1.0F, bad, 2.0F}, {.temperature = 1}, {}, 0).chosen.logprob));
  }
}

}  // namespace
}  // namespace stoker
