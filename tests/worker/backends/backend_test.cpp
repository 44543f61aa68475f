#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "base/error.h"
#include "kernels/common/bf16.h"
#include "worker/backends/cpu/cpu_backend.h"
#include "worker/backends/device.h"

namespace stoker {
namespace {

constexpr BackendLimits kLimits{.max_sequences = 2, .max_step_tokens = 160, .max_context = 192};
constexpr int kPages = 6;
constexpr int kPromptTokens = 140;
const std::vector<int32_t> kFirstPages{0, 1, 2};
const std::vector<int32_t> kOtherPages{5, 3, 4};

class CpuBackend : public testing::Test {
 protected:
  CpuBackend() : weights_(WeightLayout(architecture_).total_bytes / sizeof(Bf16)), prompt_(kPromptTokens) {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): runs must repeat
    std::normal_distribution<float> normal(0, 0.5F);
    for (Bf16& weight : weights_) weight = to_bf16(normal(random));
    for (int32_t& token : prompt_) token = static_cast<int32_t>(random() % architecture_.vocab);
  }

  // With a KV cache that holds only NaN.
  std::unique_ptr<Backend> start(int threads) {
    kv_.assign(kPages * architecture_.kv_layout().page_bytes(), std::byte{0xff});
    std::unique_ptr<Backend> backend = make_cpu_backend(architecture_, kLimits, threads);
    backend->warm_up({reinterpret_cast<const std::byte*>(weights_.data()), kv_.data(), kPages}, 0, "");
    return backend;
  }

  BatchEntry chunk(int position, int count, const std::vector<int32_t>& pages = kFirstPages) const {
    return {.position = position,
            .count = count,
            .tokens = std::span(prompt_).subspan(position, count),
            .pages = pages,
            .sampling = SamplingParams{.seed = 3, .temperature = 5}};
  }

  static Sample run(Backend& backend, const std::vector<BatchEntry>& batch) {
    backend.submit(batch);
    return backend.collect().back();
  }

  const Architecture architecture_{.vocab = 101,
                                   .hidden = 52,
                                   .intermediate = 70,
                                   .layers = 2,
                                   .heads = 10,
                                   .kv_heads = 2,
                                   .head_dim = 6,
                                   .max_positions = 192,
                                   .norm_epsilon = 1e-5F,
                                   .qkv_bias = true,
                                   .qk_norm = true,
                                   .ropes = {{{1, 0.1F, 0.01F}}},
                                   .window = 70,
                                   .sliding_layers = {0},
                                   .experts = {.count = 5, .per_token = 2, .intermediate = 9, .layers = {0}}};
  std::vector<Bf16> weights_;
  std::vector<int32_t> prompt_;
  std::vector<std::byte> kv_;
};

TEST_F(CpuBackend, BitsDependOnNeitherChunksNorBatchNorThreads) {
  const std::unique_ptr<Backend> whole = start(1);
  const Sample expected = run(*whole, {chunk(0, kPromptTokens)});
  const std::vector<float> expected_logits = whole->logits(0);
  const std::vector<std::byte> expected_kv(kv_.begin(), kv_.begin() + std::ssize(kv_) / 2);

  for (const auto& [size, threads] : {std::pair{1, 1}, {5, 2}, {33, 3}, {64, 7}}) {
    const std::unique_ptr<Backend> backend = start(threads);
    Sample last;
    for (int position = 0; position < kPromptTokens; position += size) {
      last = run(*backend,
                 {chunk(0, 1 + position % 9, kOtherPages), chunk(position, std::min(size, kPromptTokens - position))});
    }
    EXPECT_EQ(backend->logits(1), expected_logits) << "in chunks of " << size;
    EXPECT_EQ(last.chosen.token, expected.chosen.token);
    EXPECT_EQ(std::memcmp(kv_.data(), expected_kv.data(), expected_kv.size()), 0);
  }
}

TEST_F(CpuBackend, AStepInFlightFeedsTheNextAndTheEntriesMayGoAtOnce) {
  const std::unique_ptr<Backend> plain = start(2);
  prompt_[20] = run(*plain, {chunk(0, 20)}).chosen.token;
  const Sample expected = run(*plain, {chunk(20, 1)});
  const int32_t fed = prompt_[20];

  const std::unique_ptr<Backend> backend = start(2);
  backend->submit(std::vector{chunk(0, 7, kOtherPages), chunk(0, 20)});
  BatchEntry next = chunk(20, 1);
  next.tokens = {};
  next.fed_from = 1;
  backend->submit(std::vector{next});
  std::ranges::fill(prompt_, 0);
  EXPECT_EQ(backend->collect()[1].chosen.token, fed);
  backend->synchronize();
  EXPECT_EQ(backend->collect()[0].chosen.logprob, expected.chosen.logprob);
}

TEST_F(CpuBackend, APageIsCopiedAfterTheStepsBeforeIt) {
  const std::unique_ptr<Backend> backend = start(2);
  backend->submit(std::vector{chunk(0, 30)});
  backend->copy_page(kFirstPages[0], kOtherPages[0]);
  backend->collect();
  run(*backend, {chunk(30, 4), chunk(30, 4, kOtherPages)});
  backend->synchronize();
  EXPECT_EQ(backend->logits(0), backend->logits(1));
}

TEST_F(CpuBackend, SamplesOnlyWhatTheMaskAllowsEvenIfTheMaskGoesAtOnce) {
  const std::unique_ptr<Backend> backend = start(1);
  for (const int32_t token : {0, 37, 100}) {
    std::vector<uint32_t> mask(mask_words(architecture_.vocab));
    mask[token / 32] = 1U << token % 32;
    BatchEntry entry = chunk(0, 5);
    entry.mask = [&] { return std::span<const uint32_t>(mask); };
    backend->submit({&entry, 1});
    std::ranges::fill(mask, ~0U);
    EXPECT_EQ(backend->collect()[0].chosen.token, token);
  }
}

TEST_F(CpuBackend, ScoresFollowTheSamplesAndEqualWhatSamplingReported) {
  constexpr int kTokens = 9;
  const std::unique_ptr<Backend> backend = start(2);
  std::vector<Sample> sampled;
  for (int position = 0; position < kTokens; ++position) {
    BatchEntry entry = chunk(position, 1);
    entry.sampling->top_logprobs = 2;
    prompt_[position + 1] = sampled.emplace_back(run(*backend, {entry})).chosen.token;
  }

  BatchEntry scoring = chunk(0, kTokens);
  scoring.sampling.reset();
  scoring.scored = std::span(prompt_).subspan(1, kTokens);
  scoring.scored_top_logprobs = 2;
  backend->submit(std::vector{scoring, chunk(0, 3, kOtherPages)});
  const std::span<const Sample> results = backend->collect();
  ASSERT_EQ(results.size(), 1 + kTokens);
  EXPECT_EQ(results[0].chosen.logprob, sampled[2].chosen.logprob);
  for (int i = 0; i < kTokens; ++i) {
    EXPECT_EQ(results[1 + i].chosen.token, sampled[i].chosen.token);
    EXPECT_EQ(results[1 + i].chosen.logprob, sampled[i].chosen.logprob);
    EXPECT_EQ(results[1 + i].top[1].logprob, sampled[i].top[1].logprob);
  }
}

TEST_F(CpuBackend, HandsBackTheTuningOfAGpu) {
  EXPECT_EQ(make_cpu_backend(architecture_, kLimits, 1)->warm_up({}, 0, "format = 1"), "format = 1");
}

TEST_F(CpuBackend, RefusesAStepThatWouldReachOutsideItsMemory) {
  const std::unique_ptr<Backend> backend = start(1);
  EXPECT_THROW(run(*backend, {chunk(0, 1, {kPages})}), Error);
  EXPECT_THROW(run(*backend, {chunk(60, 5, {0})}), Error);
  EXPECT_THROW(run(*backend, {chunk(0, 100), chunk(0, 100, kOtherPages)}), Error);
  const std::vector<uint32_t> short_mask(1);
  BatchEntry masked = chunk(0, 1);
  masked.mask = [&] { return std::span(short_mask); };
  EXPECT_THROW(run(*backend, {masked}), Error);
  BatchEntry overscored = chunk(0, 1);
  overscored.scored = std::span(prompt_).first(2);
  EXPECT_THROW(run(*backend, {overscored}), Error);
  prompt_[0] = architecture_.vocab;
  EXPECT_THROW(run(*backend, {chunk(0, 1)}), Error);
}

TEST(OpenDevice, TakesOnlyWellFormedNames) {
  for (const char* name : {"cpu", "cpu:0", "cpu:12"}) EXPECT_GT(open_device(name)->free_bytes(), 0U);
  for (const char* name : {"", "gpu", "cuda", "cuda:", "cuda:-1", "cpu:1x", "CPU"}) {
    EXPECT_THROW(open_device(name), Error) << name;
  }
}

TEST(OpenDevice, AGpuThatIsNotThereIsBadInputWhateverTheBuildAndTheHost) {
  try {
    open_device("cuda:999");
    FAIL();
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), Error::Kind::kBadInput);
    EXPECT_TRUE(std::string_view(error.what()).starts_with("cannot use cuda:999: ")) << error.what();
  }
}

}  // namespace
}  // namespace stoker
