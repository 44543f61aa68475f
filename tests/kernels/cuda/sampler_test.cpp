#include "kernels/cuda/sampling/sampler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

#include "kernels/reference/sampling.h"
#include "tests/kernels/gpu_support.h"

namespace stoker::cuda {
namespace {

struct Row {
  std::vector<float> logits;
  SamplingParams params;
  std::vector<LogitAdjustment> adjustments;
  std::vector<uint32_t> mask;
  int32_t given = SampleRequest::kNone;
};

// Bell-shaped. With `grid` they are multiples of it, so that many tie.
std::vector<float> random_logits(int vocab, uint64_t seed, float spread, float grid = 0) {
  std::vector<float> logits(vocab);
  for (int token = 0; token < vocab; ++token) {
    const float logit = spread * (sampling_uniform(seed, 1, token) + sampling_uniform(seed, 2, token) - 1);
    logits[token] = grid == 0 ? logit : std::round(logit / grid) * grid;
  }
  return logits;
}

// Row i is at position i. Also checks that the logits are left as they were.
std::vector<Sample> sample_on_gpu(const std::vector<Row>& rows) {
  const int vocab = static_cast<int>(rows.front().logits.size());
  const int stride = (vocab + 3) / 4 * 4;
  std::vector<float> logits(rows.size() * stride, NAN);
  std::vector<SampleRequest> requests;
  std::vector<AdjustmentSlot> slots(1);
  std::vector<uint32_t> masks(mask_words(vocab));
  for (int32_t index = 0; const Row& row : rows) {
    std::ranges::copy(row.logits, logits.begin() + index * stride);
    requests.push_back(
        {row.params, index++, static_cast<int32_t>(slots.size()), static_cast<int32_t>(row.adjustments.size()),
         row.mask.empty() ? SampleRequest::kNone : static_cast<int32_t>(masks.size()) / mask_words(vocab), row.given});
    masks.insert(masks.end(), row.mask.begin(), row.mask.end());
    for (const LogitAdjustment& adjustment : row.adjustments) slots.push_back({adjustment});
  }
  const auto device_logits = to_device(logits);
  const auto device_requests = to_device(requests);
  const auto device_slots = to_device(slots);
  const auto device_masks = to_device(masks);
  const DeviceBuffer<Sample> samples(rows.size());
  const DeviceBuffer<int32_t> tokens(rows.size());
  const Sampler sampler(vocab, static_cast<int>(rows.size()));
  const Stream stream;
  sampler.sample({static_cast<int>(rows.size()), device_logits.data(), stride, device_requests.data(),
                  device_slots.data(), samples.data(), tokens.data(), device_masks.data()},
                 stream);

  EXPECT_EQ(std::memcmp(to_host(device_logits).data(), logits.data(), device_logits.bytes()), 0);
  std::vector<Sample> result = to_host(samples);
  EXPECT_TRUE(std::ranges::equal(to_host(tokens), result, {}, {}, [](auto& sample) { return sample.chosen.token; }));
  return result;
}

void expect_same(const TokenLogprob& actual, const TokenLogprob& expected) {
  EXPECT_EQ(actual.token, expected.token);
  EXPECT_NEAR(actual.logprob, expected.logprob, 1e-4);
}

void expect_reference(const std::vector<Row>& rows) {
  const std::vector<Sample> samples = sample_on_gpu(rows);
  for (int32_t index = 0; index < std::ssize(rows); ++index) {
    SCOPED_TRACE(index);
    const auto& [logits, params, adjustments, mask, given] = rows[index];
    const Sample expected = given == SampleRequest::kNone ? reference::sample(logits, params, adjustments, index, mask)
                                                          : reference::score(logits, given, params.top_logprobs);
    expect_same(samples[index].chosen, expected.chosen);
    ASSERT_EQ(samples[index].top_count, expected.top_count);
    for (int i = 0; i < expected.top_count; ++i) expect_same(samples[index].top[i], expected.top[i]);
  }
}

// Every setting alone and in combination, on flat, peaked and tied logits.
std::vector<Row> random_rows(int vocab, int count) {
  std::vector<Row> rows;
  for (uint64_t seed = 0; std::ssize(rows) < count; ++seed) {
    uint64_t bits = mix_bits(seed + vocab);
    const auto pick = [&]<typename T>(std::initializer_list<T> choices) {
      return choices.begin()[(bits = mix_bits(bits)) % choices.size()];
    };
    Row row{.logits = random_logits(vocab, seed, pick({2.0F, 30.0F}), pick({0.0F, 0.0F, 0.25F})),
            .params = {.seed = seed,
                       .temperature = pick({0.0F, 0.3F, 1.0F, 1.0F, 2.0F}),
                       .top_p = pick({1.0F, 1.0F, 0.9F, 0.3F, 0.001F}),
                       .min_p = pick({0.0F, 0.0F, 0.0F, 0.4F, 1.0F}),
                       .top_k = pick({0, 0, 0, 1, 40, 900, 3000}),
                       .top_logprobs = pick({0, 0, 0, 3, kMaxTopLogprobs})}};
    const int step = pick({vocab, vocab, 3});
    for (int token = step; token < vocab; token += step) {
      row.adjustments.push_back({token, pick({1.0F, 1.3F, 0.8F}), pick({0.0F, 1.5F, -INFINITY})});
    }
    // A mask allows no token, one in 32, or all.
    const int density = pick({-1, -1, -1, -1, 0, 1, 1, 32});
    row.mask.resize(density < 0 ? 0 : mask_words(vocab));
    for (uint32_t& word : row.mask) word = density == 32 ? ~0U : density << (bits = mix_bits(bits)) % 32;
    if (seed % 11 == 5) row.given = static_cast<int32_t>(bits % vocab);
    rows.push_back(std::move(row));
  }
  return rows;
}

using SamplerTest = testing::GpuTest;

TEST_F(SamplerTest, TinyVocabulary) { expect_reference(random_rows(7, 16)); }
TEST_F(SamplerTest, VocabularyOfTwoSlices) { expect_reference(random_rows(5003, 200)); }
TEST_F(SamplerTest, FullSizeVocabulary) { expect_reference(random_rows(151936, 16)); }

TEST_F(SamplerTest, TiesGoToTheLowestToken) {
  std::vector<float> logits(9000, -1);
  logits[300] = -0.0F;
  logits[301] = logits[8999] = 0.0F;
  expect_reference({{logits, {.top_logprobs = 5}}, {logits, {}, {{.token = 300, .bias = -INFINITY}}}});
}

TEST_F(SamplerTest, ExtremeSettings) {
  const std::vector<float> logits = random_logits(5000, 1, 10);
  std::vector<LogitAdjustment> all_but_one;
  for (int token = 1; token < 5000; ++token) all_but_one.push_back({.token = token, .bias = -INFINITY});
  expect_reference({{logits, {.temperature = 1e-30F}},
                    {logits, {.temperature = 1e30F, .top_k = 2}},
                    {logits, {.temperature = 1, .top_p = 0}},
                    {logits, {.temperature = 1, .top_k = 1 << 30}},
                    {logits, {.temperature = 1, .top_p = 0.5F, .top_k = 10}, all_but_one}});
}

TEST_F(SamplerTest, LogitsThatAreNotFiniteGiveNan) {
  std::vector<Row> rows;
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    rows.push_back({random_logits(5000, 1, 10), {.temperature = 1, .top_p = 0.5F, .top_logprobs = 2}});
    rows.back().logits[4500] = bad;
  }
  rows.push_back({std::vector<float>(5000, NAN), {}});
  for (const Sample& sample : sample_on_gpu(rows)) {
    EXPECT_EQ(sample.chosen.token, 0);
    EXPECT_TRUE(std::isnan(sample.chosen.logprob));
    EXPECT_EQ(sample.top_count, 0);
  }
}

}  // namespace
}  // namespace stoker::cuda
