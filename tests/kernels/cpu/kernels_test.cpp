#include "kernels/cpu/kernels.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "kernels/cpu/quantize.h"
#include "kernels/reference/layers.h"
#include "tests/kernels/kv_cache.h"

namespace stoker::cpu {
namespace {

constexpr float kEpsilon = 1e-5F;
constexpr Bf16 kNan{0xffff};

// Every instruction set that this processor has is tested.
class CpuKernels : public ::testing::TestWithParam<const Routines*> {
 protected:
  std::vector<float> floats(int count, float deviation = 1) {
    std::normal_distribution<float> normal(0, deviation);
    std::vector<float> values(count);
    for (float& value : values) value = normal(random_);
    return values;
  }
  std::vector<Bf16> bf16s(int count) { return reference::to_bf16s(floats(count)); }

  static void expect_near(const std::vector<float>& ours, const std::vector<float>& expected, double tolerance) {
    ASSERT_EQ(ours.size(), expected.size());
    for (size_t i = 0; i < ours.size(); ++i) {
      ASSERT_NEAR(ours[i], expected[i], tolerance * std::max(1.0F, std::abs(expected[i]))) << "at " << i;
    }
  }

  Kernels kernels_{3, *GetParam()};
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed): runs must repeat
};

INSTANTIATE_TEST_SUITE_P(, CpuKernels, ::testing::ValuesIn(usable_routines()),
                         [](const auto& test) { return test.param->name; });

TEST_P(CpuKernels, MatmulMatchesTheReferenceAtEveryRaggedEdge) {
  for (int rows = 1; rows <= 13; ++rows) {
    for (const auto& [columns, inner] : {std::pair{1, 1}, {7, 15}, {64, 64}, {131, 77}}) {
      const std::vector<float> input = floats(rows * inner);
      const std::vector<Bf16> weights = bf16s(columns * inner);
      std::vector<float> output(rows * columns, NAN);
      kernels_.matmul(input.data(), weights.data(), rows, columns, inner, output.data());
      expect_near(output, reference::matmul(input, weights, inner), 2e-5);
    }
  }
}

TEST_P(CpuKernels, Fp8MatmulMatchesTheReference) {
  for (const auto& [rows, columns, inner] : {std::array{1, 1, 1}, {3, 7, 15}, {13, 131, 77}}) {
    std::vector<float> input = floats(rows * inner);
    std::fill_n(input.begin(), rows > 1 ? inner : 0, 0.0F);
    const std::vector<Bf16> weights = bf16s(columns * inner);
    std::vector<Fp8> values(weights.size());
    std::vector<float> scales(columns);
    for (int i = 0; i < columns; ++i)
      scales[i] = quantize_row(std::span(weights).subspan(i * inner, inner), &values[i * inner]);
    const std::vector<float> expected = reference::fp8_matmul(input, weights, inner);
    std::vector<float> output(rows * columns, NAN);
    kernels_.matmul(input.data(), Fp8Matrix{values.data(), scales.data()}, rows, columns, inner, output.data());
    expect_near(output, expected, 2e-5);
  }
}

TEST(Fp8, EveryBf16AndItsNeighboursRoundAsTheReferenceDoes) {
  for (uint32_t high = 0; high <= 0xffff; ++high) {
    for (const uint32_t low : {0, 1, 0xffff}) {
      const auto number = std::bit_cast<float>(high << 16 | low);
      const float ours = widen_fp8(to_fp8(number));
      if (std::isnan(number)) {
        ASSERT_TRUE(std::isnan(ours));
      } else {
        const std::array row{std::clamp(number, -kLargestFp8, kLargestFp8), kLargestFp8};  // whose scale is 1
        ASSERT_EQ(ours, reference::round_to_fp8(row, 2).front()) << number;
      }
    }
  }
  EXPECT_EQ(to_fp8(1).bits, 0x38);
  EXPECT_EQ(to_fp8(-0x1p-9F).bits, 0x81);
  EXPECT_EQ(to_fp8(1e9F).bits, 0x7e);
}

TEST(Fp8, ARowThatIsNotFiniteStaysSo) {
  for (const float bad : {NAN, INFINITY}) {
    std::array row{1.0F, bad, 2.0F};
    EXPECT_FALSE(std::isfinite(quantize_in_place(row)));
  }
}

TEST_P(CpuKernels, ARowOfAMatmulHasTheSameBitsAloneOnOneThread) {
  constexpr int kRows = 17;
  constexpr int kColumns = 203;
  constexpr int kInner = 117;
  const std::vector<float> input = floats(kRows * kInner);
  const std::vector<Bf16> weights = bf16s(kColumns * kInner);
  std::vector<float> together(kRows * kColumns);
  kernels_.matmul(input.data(), weights.data(), kRows, kColumns, kInner, together.data());
  std::vector<float> alone(together.size());
  Kernels single(1, *GetParam());
  for (int row = 0; row < kRows; ++row) {
    single.matmul(&input[row * kInner], weights.data(), 1, kColumns, kInner, &alone[row * kColumns]);
  }
  EXPECT_EQ(alone, together);
}

TEST_P(CpuKernels, RmsNormMatchesTheReferenceWhereEpsilonMattersAndWhereItDoesNot) {
  for (const auto& [width, deviation] : {std::pair{3, 1.0F}, {64, 1e-3F}, {579, 100.0F}}) {
    const std::vector<float> input = floats(19 * width, deviation);
    const std::vector<Bf16> weights = bf16s(width);
    std::vector<float> output(input.size());
    kernels_.rms_norm(input.data(), weights.data(), 19, width, kEpsilon, output.data());
    expect_near(output, reference::rms_norm(input, weights, kEpsilon), 2e-6);
  }
}

TEST_P(CpuKernels, GatesMatchTheReferenceAlsoWhereTheExponentialOverflows) {
  for (const float deviation : {1.0F, 10.0F, 1e4F}) {
    const std::vector<float> gate_up = floats(11 * 2 * 75, deviation);
    std::vector<float> output(gate_up.size() / 2);
    for (const Activation activation : {Activation::kSilu, Activation::kGeluTanh}) {
      kernels_.apply_gate(gate_up.data(), 11, 75, activation, output.data());
      expect_near(output, reference::apply_gate(gate_up, 75, activation), 2e-6);
    }
  }
}

TEST_P(CpuKernels, ChoosesTheReferencesExpertsAlsoAmongTies) {
  for (int count = 1; count <= 12; ++count) {
    std::vector<float> logits = floats(12, 2);
    for (float& logit : logits) logit = std::round(logit);
    const bool normalized = count % 2 == 0;
    std::vector<ExpertShare> chosen(count);
    choose_experts(logits, normalized, chosen);
    for (int i = 0; const auto [expert, share] : reference::choose_experts(logits, count, normalized)) {
      EXPECT_EQ(chosen[i].expert, expert);
      EXPECT_NEAR(chosen[i++].share, share, 1e-6);
    }
  }
}

std::vector<TokenPlace> places_from(int position, int rows, const std::vector<int32_t>& pages) {
  std::vector<TokenPlace> places(rows);
  for (TokenPlace& place : places) place = {position++, pages.data()};
  return places;
}

// The first `kept` values of each row.
std::vector<float> left_columns(const std::vector<float>& rows, int width, int kept) {
  std::vector<float> result;
  for (auto row = rows.begin(); row != rows.end(); row += width) result.insert(result.end(), row, row + kept);
  return result;
}

TEST_P(CpuKernels, RopeAndStoreMatchesTheReferenceAndWritesNoOtherSlot) {
  constexpr KvLayout kLayout{.layers = 2, .kv_heads = 2, .head_dim = 20};
  constexpr int kHeads = 4;
  constexpr int kWidth = (kHeads + 2 * kLayout.kv_heads) * kLayout.head_dim;
  constexpr int kPosition = 100'030;
  constexpr int kRows = 20;
  std::vector<int32_t> pages(kPosition / KvLayout::kPageTokens, 1);
  pages.insert(pages.end(), {2, 0});
  const std::vector<TokenPlace> places = places_from(kPosition, kRows, pages);
  const std::vector<float> frequencies = floats(kLayout.head_dim / 2);
  std::vector<float> angles(kRows * kLayout.head_dim);
  kernels_.rope_angles(places, frequencies, 1, angles.data());

  for (const bool extras : {false, true}) {
    const std::vector<Bf16> bias = bf16s(extras ? kWidth : 0);
    const std::vector<Bf16> q_norm = bf16s(extras ? kLayout.head_dim : 0);
    const std::vector<Bf16> k_norm = bf16s(extras ? kLayout.head_dim : 0);
    std::vector<float> qkv = floats(kRows * kWidth);
    std::vector<Bf16> kv = bf16s(3 * kLayout.page_elements());
    std::vector<Bf16> expected_kv = kv;
    const std::vector<float> queries = reference::rope_and_store(
        qkv, kPosition, {kHeads, frequencies, bias, q_norm, k_norm, kEpsilon}, {kLayout, 1, pages}, expected_kv);
    kernels_.rope_and_store(qkv.data(), angles.data(), places,
                            {kv.data(), kLayout, 1, kHeads, bias.data(), q_norm.data(), k_norm.data(), kEpsilon});
    expect_near(left_columns(qkv, kWidth, kHeads * kLayout.head_dim), queries, 1e-5);
    expect_near(reference::to_floats(kv), reference::to_floats(expected_kv), 0x1p-7);
  }
}

TEST_P(CpuKernels, AttentionMatchesTheReferenceAndIgnoresSlotsPastTheEnd) {
  constexpr int kRows = 4;
  const std::vector<int32_t> pages{2, 0, 1};
  for (const auto& [group, head_dim, position] : {std::array{1, 128, 0}, {2, 64, 62}, {4, 6, 125}, {7, 86, 150}}) {
    const KvLayout layout{.layers = 2, .kv_heads = 2, .head_dim = head_dim};
    const int heads = group * layout.kv_heads;
    const int width = (heads + 2 * layout.kv_heads) * head_dim;
    std::vector<Bf16> kv(3 * layout.page_elements(), kNan);
    const reference::SequenceCache cache{layout, 1, pages};
    const std::vector<float> frequencies(head_dim / 2);
    reference::rope_and_store(floats((position + kRows) * 2 * layout.kv_heads * head_dim), 0, {0, frequencies}, cache,
                              kv);

    for (const auto& [deviation, window] : {std::pair{2.0F, kNoWindow}, {50.0F, kNoWindow}, {2.0F, 1}, {2.0F, 64}}) {
      const std::vector<float> qkv = floats(kRows * width, deviation);
      std::vector<float> output(kRows * heads * head_dim, NAN);
      kernels_.attention(qkv.data(), places_from(position, kRows, pages),
                         {.kv = kv.data(), .layout = layout, .layer = 1, .heads = heads, .window = window},
                         output.data());
      const std::vector<float> queries = left_columns(qkv, width, heads * head_dim);
      expect_near(output, reference::attention(queries, heads, position, cache, kv, window), 2e-6 * deviation);

      KvLayout narrow = layout;
      narrow.fp8 = true;
      std::vector<std::byte> fp8 = testing::as_cache(kv, narrow);
      kernels_.attention(qkv.data(), places_from(position, kRows, pages),
                         {.kv = fp8.data(), .layout = narrow, .layer = 1, .heads = heads, .window = window},
                         output.data());
      expect_near(output,
                  reference::attention(queries, heads, position, cache, testing::from_cache(fp8, narrow), window),
                  2e-6 * deviation);
    }
  }
}

TEST(ThreadPool, RunsEachIndexOnceInLoopAfterLoop) {
  ThreadPool pool(4);
  for (int loop = 0; loop < 1000; ++loop) {
    std::vector<int> calls(loop % 23);
    pool.run(static_cast<int>(calls.size()), [&](int index) { ++calls[index]; });
    ASSERT_EQ(calls, std::vector<int>(calls.size(), 1));
  }
}

}  // namespace
}  // namespace stoker::cpu
