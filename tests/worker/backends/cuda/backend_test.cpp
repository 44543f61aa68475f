// The CUDA back end against the CPU's, which is in turn checked against transformers.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <thread>

#include "base/error.h"
#include "kernels/cpu/quantize.h"
#include "kernels/cuda/gemm/large_gemm.h"
#include "kernels/cuda/gemm/medium_gemm.h"
#include "kernels/cuda/gemm/tuner.h"
#include "kernels/cuda/gemm/tuning.h"
#include "tests/kernels/gpu_support.h"
#include "tests/kernels/kv_cache.h"
#include "worker/backends/cpu/cpu_backend.h"
#include "worker/backends/cuda/cuda_device.h"
#include "worker/model/weight_layout.h"

namespace stoker::cuda {
namespace {

using testing::relative_error;

constexpr BackendLimits kLimits{.max_sequences = 20, .max_step_tokens = 90, .max_context = 250};
constexpr int kSequencePages = 4;
constexpr int kPages = 1 + kLimits.max_sequences * kSequencePages;  // page 0 is for warming up
constexpr double kTolerance = 0.03;                                 // two layers of bf16 give about 0.01
// Small differences make activations round to other FP8 values, so the two differ by much of FP8's own error:
// up to 0.13 in the worst row.
constexpr double kFp8Tolerance = 0.2;

Rope rope_of(int head_dim, float theta) {
  Rope rope;
  for (int i = 0; i < head_dim / 2; ++i) rope.frequencies.push_back(std::pow(theta, -2.0F * i / head_dim));
  return rope;
}

Architecture tiny(int head_dim, bool qkv_bias, bool qk_norm) {
  Architecture model{.vocab = 1001,
                     .hidden = 200,
                     .intermediate = 328,
                     .layers = 2,
                     .heads = 6,
                     .kv_heads = 2,
                     .head_dim = head_dim,
                     .norm_epsilon = 1e-5F,
                     .qkv_bias = qkv_bias,
                     .qk_norm = qk_norm,
                     .tied_embeddings = qkv_bias};
  model.ropes = {rope_of(head_dim, 1e3F)};
  return model;
}

Architecture tiny_gemma(int head_dim) {
  Architecture model = tiny(head_dim, false, true);
  model.ropes.push_back(rope_of(head_dim, 50));
  model.ropes.back().scale = 1.1F;
  model.window = 37;
  model.sliding_layers = {0};
  model.activation = Activation::kGeluTanh;
  model.embedding_scale = 14;
  model.output_norms = true;
  return model;
}

// Every token goes to every expert, since the two back ends may rank a near tie differently.
Architecture tiny_mixture() {
  Architecture model = tiny(128, false, true);
  model.experts = {.count = 5, .per_token = 5, .intermediate = 48, .layers = {1}};
  return model;
}

std::vector<Bf16> random_weights(const Architecture& model) {
  const WeightLayout layout(model);
  std::vector<Bf16> weights = testing::random_bf16(layout.total_bytes / 2, 1, 1 / std::sqrt(model.hidden));
  auto* region = reinterpret_cast<std::byte*>(weights.data());
  for (const WeightTensor& tensor : layout.tensors) {
    for (Bf16& weight : std::span(weights).subspan(tensor.offset / 2, tensor.is_norm ? tensor.shape[0] : 0)) {
      weight = to_bf16(1 + 3 * to_float(weight));
    }
    for (int row = 0; tensor.scales && row < tensor.shape[0]; ++row) {
      const float deviation = (0.5F + 0.25F * static_cast<float>(row % 4)) / std::sqrt(model.hidden);
      reinterpret_cast<float*>(region + *tensor.scales)[row] =
          cpu::quantize_row(testing::random_bf16(tensor.shape[1], tensor.offset + row, deviation),
                            reinterpret_cast<Fp8*>(region + tensor.offset) + row * tensor.shape[1]);
    }
  }
  return weights;
}

// Both back ends, given the same steps. KV slots start as NaN.
class Pair {
 public:
  explicit Pair(const Architecture& model, std::string_view saved_tuning = "", int decode_sms = 0,
                const BackendLimits& limits = kLimits)
      : tolerance_(model.fp8 || model.fp8_kv ? kFp8Tolerance : kTolerance),
        weights_(random_weights(model)),
        layout_(model.kv_layout()),
        kv_(kPages * layout_.page_bytes(), std::byte{0xff}),
        gpu_weights_(weights_.size()),
        gpu_kv_(to_device(kv_)) {
    auto* gpu_weights = reinterpret_cast<std::byte*>(gpu_weights_.data());
    auto* weights = reinterpret_cast<std::byte*>(weights_.data());
    device_->upload(gpu_weights, gpu_weights_.bytes(), [&](uint64_t offset, std::span<std::byte> into) {
      std::memcpy(into.data(), weights + offset, into.size());
    });
    Lanes lanes = device_->make_lanes(model, limits, decode_sms);
    cpu = make_cpu_backend(model, limits, 2);
    tuning = lanes.warm_up({gpu_weights, gpu_kv_.data(), kPages}, 0, saved_tuning);
    gpu = std::move(lanes.main);
    prefill_lane = std::move(lanes.prefill);
    cpu->warm_up({weights, kv_.data(), kPages}, 0, "");
  }

  void submit(std::span<const BatchEntry> batch) const {
    gpu->submit(batch);
    cpu->submit(batch);
  }

  void collect() const {
    const std::span<const Sample> actual = gpu->collect();
    const std::span<const Sample> expected = cpu->collect();
    EXPECT_EQ(actual.size(), expected.size());
    for (size_t i = 0; i < std::min(actual.size(), expected.size()); ++i) {
      EXPECT_EQ(actual[i].chosen.token, expected[i].chosen.token);
      EXPECT_NEAR(actual[i].chosen.logprob, expected[i].chosen.logprob, 4 * tolerance_);
    }
  }

  void expect_same_logits(int samples) const {
    for (int i = 0; i < samples; ++i) EXPECT_LT(relative_error(gpu->logits(i), cpu->logits(i)), tolerance_) << i;
  }

  // The same slots have been written, with the same values.
  void expect_same_kv() const {
    gpu->synchronize();
    cpu->synchronize();
    const std::vector<Bf16> gpu_kv = testing::from_cache(to_host(gpu_kv_), layout_);
    const std::vector<Bf16> cpu_kv = testing::from_cache(kv_, layout_);
    std::vector<Bf16> actual;
    std::vector<Bf16> expected;
    for (size_t i = layout_.page_elements(); i < cpu_kv.size(); ++i) {
      if (std::isnan(to_float(gpu_kv[i])) && std::isnan(to_float(cpu_kv[i]))) continue;
      actual.push_back(gpu_kv[i]);
      expected.push_back(cpu_kv[i]);
    }
    EXPECT_LT(relative_error(actual, expected), tolerance_);
  }

 private:
  double tolerance_;
  std::unique_ptr<Device> device_ = open_gpu(0);
  std::vector<Bf16> weights_;
  KvLayout layout_;
  std::vector<std::byte> kv_;
  DeviceBuffer<Bf16> gpu_weights_;
  DeviceBuffer<std::byte> gpu_kv_;

 public:
  std::unique_ptr<Backend> gpu;
  std::unique_ptr<Backend> prefill_lane;
  std::unique_ptr<Backend> cpu;
  std::string tuning;
};

// Seeded steps of every kind. A large bias or a mask decides each sample, so that both back ends feed the same tokens
// on.
class Script {
 public:
  Script() : pages_(kPages - 1), tokens_(kLimits.max_context), positions_(kLimits.max_sequences) {
    std::iota(pages_.begin(), pages_.end(), 1);
    std::ranges::shuffle(pages_, random_);
    for (int32_t& token : tokens_) token = below(1001);
    for (const int32_t token : tokens_) {
      biases_.push_back({.token = token, .bias = 100});
      masks_.emplace_back(mask_words(1001))[token / 32] = 1U << token % 32;
    }
  }

  // Valid until the script goes.
  std::vector<BatchEntry> next(int sequences, bool only_decode) {
    std::vector<BatchEntry> batch;
    const int previous_samples = std::exchange(samples_, 0);
    const int first = below(kLimits.max_sequences);
    for (int left = kLimits.max_step_tokens; std::ssize(batch) < sequences;) {
      const size_t sequence = (first + batch.size()) % kLimits.max_sequences;
      const int room = std::min(left - (sequences - static_cast<int>(batch.size()) - 1), 70);
      BatchEntry entry{.count = only_decode || below(2) == 0 ? 1 : 1 + below(room), .pages = pages(sequence)};
      if (positions_[sequence] + entry.count > kLimits.max_context) positions_[sequence] = 0;
      entry.position = std::exchange(positions_[sequence], positions_[sequence] + entry.count);
      if (entry.count == 1 && previous_samples > 0 && below(2) == 0) {
        entry.fed_from = below(previous_samples);
      } else {
        entry.tokens = std::span(tokens_).subspan(below(100), entry.count);
      }
      if (only_decode || below(3) != 0) {
        entry.sampling = SamplingParams{.temperature = static_cast<float>(below(2))};
        entry.adjustments = std::span(biases_).subspan(below(100), 1);
        if (below(3) == 0) entry.mask = [mask = std::span<const uint32_t>(masks_[below(100)])] { return mask; };
        ++samples_;
      }
      if (!only_decode && below(3) == 0) entry.scored = std::span(tokens_).subspan(below(100), 1 + below(entry.count));
      left -= entry.count;
      batch.push_back(entry);
    }
    return batch;
  }

  int last_samples() const { return samples_; }

  std::span<const int32_t> pages(size_t sequence) const {
    return std::span(pages_).subspan(sequence * kSequencePages, kSequencePages);
  }
  std::span<const int32_t> tokens(size_t count) const { return std::span(tokens_).first(count); }

 private:
  int below(int limit) { return static_cast<int>(random_() % limit); }

  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed): runs must repeat
  std::vector<int32_t> pages_;
  std::vector<int32_t> tokens_;
  std::vector<LogitAdjustment> biases_;
  std::vector<std::vector<uint32_t>> masks_;
  std::vector<int32_t> positions_;
  int samples_ = 0;
};

void check_seeded_steps(const Pair& pair) {
  Script script;
  for (int round = 0; round < 3; ++round) {
    for (const int sequences : {2, 20, 1, 3, 7, 11}) {
      SCOPED_TRACE(formatted("round {}, {} sequences", round, sequences));
      pair.submit(script.next(sequences, round == 2));
      pair.submit(script.next(sequences, round == 1));
      pair.collect();
      pair.collect();
      pair.expect_same_logits(script.last_samples());
    }
    pair.expect_same_kv();
  }
}

using CudaBackendTest = testing::GpuTest;

TEST_F(CudaBackendTest, AgreesOnLlama) { check_seeded_steps(Pair(tiny(128, false, false))); }
TEST_F(CudaBackendTest, AgreesOnQwen2) { check_seeded_steps(Pair(tiny(64, true, false))); }
TEST_F(CudaBackendTest, AgreesOnQwen3) { check_seeded_steps(Pair(tiny(128, false, true))); }
TEST_F(CudaBackendTest, AgreesOnGemma) { check_seeded_steps(Pair(tiny_gemma(256))); }
TEST_F(CudaBackendTest, AgreesOnAMixtureOfExperts) { check_seeded_steps(Pair(tiny_mixture())); }

TEST_F(CudaBackendTest, AgreesInFp8) {
  for (Architecture model : {tiny(64, true, false), tiny(128, false, true), tiny_gemma(128), tiny_mixture()}) {
    model.fp8 = true;
    EXPECT_THROW(open_gpu(0)->make_backend(model, kLimits), Error) << "its sizes are no multiples of 16";
    if (current_gpu().compute_capability != 90) GTEST_SKIP() << "FP8 needs compute capability 9.0";
    model.hidden = 208;
    model.intermediate = 336;
    check_seeded_steps(Pair(model));
  }
}

TEST_F(CudaBackendTest, AgreesWithAnFp8Cache) {
  if (current_gpu().compute_capability != 90) GTEST_SKIP() << "FP8 needs compute capability 9.0";
  for (Architecture model : {tiny(64, true, false), tiny(128, false, true), tiny_gemma(256)}) {
    model.fp8_kv = true;
    check_seeded_steps(Pair(model));
  }
}

// The tuner would seldom choose it for so small a model.
TEST_F(CudaBackendTest, AgreesWithTheMediumGemmWhereverItCanRun) {
  constexpr MediumVariant kVariant{96, 2};
  if (!medium_supports({96, 256, Finish::kStore, 1}, kVariant)) GTEST_SKIP() << "this GPU or build has no medium GEMM";
  for (const bool fp8 : {false, true}) {
    Architecture model = tiny(fp8 ? 64 : 128, true, false);
    model.hidden = 256;
    model.intermediate = 384;
    model.fp8 = fp8;
    Tuning tuning = parse_tuning(Pair(model).tuning, current_tuning_key());
    for (auto& [shape, method] : tuning.methods) {
      if (shape.finish != Finish::kStoreFloat) method = kVariant;
    }
    const Pair pair(model, format_tuning(tuning));
    EXPECT_EQ(pair.tuning, format_tuning(tuning));
    check_seeded_steps(pair);
  }
}

TEST_F(CudaBackendTest, AgreesWithTheLargeGemm) {
  if (large_variants({256, 256, Finish::kStore, 256}).empty()) GTEST_SKIP() << "this GPU or build has no large GEMM";
  BackendLimits limits = kLimits;
  limits.max_step_tokens = 320;
  const Script script;
  const SamplingParams greedy{.temperature = 0};
  const std::array<BatchEntry, 3> batch{{{0, 200, script.tokens(200), std::nullopt, script.pages(0), greedy},
                                         {0, 1, script.tokens(1), std::nullopt, script.pages(1), greedy},
                                         {0, 90, script.tokens(90), std::nullopt, script.pages(2), greedy}}};
  for (const bool fp8 : {false, true}) {
    Architecture model = tiny(128, true, false);
    model.hidden = 1024;  // wide enough to be split
    model.intermediate = 1024;
    model.fp8 = fp8;
    Tuning tuning = parse_tuning(Pair(model, "", 0, limits).tuning, current_tuning_key());
    for (auto& [shape, method] : tuning.methods) {
      if (shape.rows > 128) method = large_variants(shape).back();
    }
    const Pair pair(model, format_tuning(tuning), 0, limits);
    EXPECT_EQ(pair.tuning, format_tuning(tuning));
    pair.submit(batch);
    pair.gpu->collect();
    pair.expect_same_logits(static_cast<int>(pair.cpu->collect().size()));
  }
}

TEST_F(CudaBackendTest, AgreesOnChunksOfALongPromptBesideOtherSequences) {
  BackendLimits limits = kLimits;
  limits.max_context = 2000;
  const Pair pair(tiny(128, false, false), "", 0, limits);
  const Script script;
  std::vector<int32_t> pages;
  for (int sequence = 2; sequence < 10; ++sequence)
    std::ranges::copy(script.pages(sequence), std::back_inserter(pages));
  const SamplingParams greedy{.temperature = 0};
  for (int step = 0; step < 25; ++step) {
    const std::array<BatchEntry, 3> batch{
        {{0, 9, script.tokens(9), std::nullopt, script.pages(0)},
         {step, 1, script.tokens(1), std::nullopt, script.pages(1)},
         {80 * step, 80, script.tokens(80 + step).last(80), std::nullopt, pages, greedy}}};
    pair.submit(batch);
    pair.gpu->collect();
    pair.expect_same_logits(static_cast<int>(pair.cpu->collect().size()));
  }
  pair.expect_same_kv();
}

TEST_F(CudaBackendTest, ThePrefillLaneAgrees) {
  Pair pair(tiny(128, false, false), "", 16);
  std::swap(pair.gpu, pair.prefill_lane);
  check_seeded_steps(pair);
}

// Each sequence is prefilled in one lane while those before it decode in the other.
TEST_F(CudaBackendTest, LanesWorkAtOnceOnTheSamePages) {
  const Pair pair(tiny(64, true, false), "", 16);
  EXPECT_NE(pair.tuning.find(" on 16 SMs"), std::string::npos) << pair.tuning;
  const Script script;
  std::vector<BatchEntry> decodes;
  for (int sequence = 0; sequence < kLimits.max_sequences; ++sequence) {
    SCOPED_TRACE(formatted("sequence {}", sequence));
    const int length = 60 + sequence;
    const BatchEntry prompt{.count = length, .tokens = script.tokens(length), .pages = script.pages(sequence)};
    pair.prefill_lane->submit({&prompt, 1});
    pair.cpu->submit({&prompt, 1});
    pair.cpu->collect();
    pair.submit(decodes);
    pair.gpu->collect();
    pair.expect_same_logits(static_cast<int>(pair.cpu->collect().size()));
    while (!pair.prefill_lane->ready()) std::this_thread::yield();
    pair.prefill_lane->collect();
    for (BatchEntry& entry : decodes) ++entry.position;
    decodes.push_back({length, 1, script.tokens(1), std::nullopt, prompt.pages, SamplingParams{}});
  }
  pair.expect_same_kv();
}

TEST_F(CudaBackendTest, CopiesAPageInOrderWithSteps) {
  const Pair pair(tiny(64, true, false));
  const Script script;
  const BatchEntry prompt{.count = 40, .tokens = script.tokens(40), .pages = script.pages(0)};
  const BatchEntry fork{
      .position = 40, .count = 2, .tokens = script.tokens(2), .pages = script.pages(1), .sampling = SamplingParams{}};
  for (Backend* backend : {pair.gpu.get(), pair.cpu.get()}) {
    backend->submit({&prompt, 1});
    backend->copy_page(script.pages(0)[0], script.pages(1)[0]);
    backend->submit({&fork, 1});
    EXPECT_TRUE(backend->collect().empty());
    backend->collect();
  }
  pair.expect_same_logits(1);
  pair.expect_same_kv();
}

TEST_F(CudaBackendTest, SavedTuningGivesEqualBitsAndStaleTuningIsReplaced) {
  const Architecture model = tiny(64, true, false);
  const auto all_logits = [](const Pair& pair) {
    Script script;
    std::vector<std::vector<float>> logits;
    for (const int sequences : {4, 1, 20, 2}) {
      pair.gpu->submit(script.next(sequences, sequences < 4));
      pair.gpu->collect();
      for (int sample = 0; sample < script.last_samples(); ++sample) logits.push_back(pair.gpu->logits(sample));
      pair.gpu->synchronize();
    }
    return logits;
  };
  const Pair first(model);
  const Pair second(model, first.tuning);
  EXPECT_EQ(second.tuning, first.tuning);
  EXPECT_TRUE(all_logits(first) == all_logits(second));

  std::string stale = first.tuning;
  stale.insert(stale.find("gpu = \"") + 7, "Another ");
  EXPECT_EQ(Pair(model, stale).tuning.find("Another"), std::string::npos);
}

TEST_F(CudaBackendTest, RefusesWhatItCannotRun) {
  EXPECT_THROW(open_gpu(1000), Error);
  EXPECT_THROW(open_gpu(0)->make_backend(tiny(80, false, false), kLimits), Error);
}

TEST_F(CudaBackendTest, UploadsEveryPieceAndPassesOnAFailure) {
  const std::unique_ptr<Device> device = open_gpu(0);
  std::vector<uint32_t> words(15'000'001);
  std::iota(words.begin(), words.end(), 0);
  const DeviceBuffer<uint32_t> buffer(words.size());
  auto* to = reinterpret_cast<std::byte*>(buffer.data());
  EXPECT_THROW(device->upload(to, buffer.bytes(), [](uint64_t, std::span<std::byte>) { fail("truncated"); }), Error);
  device->upload(to, buffer.bytes(), [&](uint64_t offset, std::span<std::byte> into) {
    std::memcpy(into.data(), &words[offset / sizeof(uint32_t)], into.size());
  });
  EXPECT_TRUE(to_host(buffer) == words);
}

}  // namespace
}  // namespace stoker::cuda
