#include "kernels/cuda/attention/attention.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include "base/error.h"
#include "tests/kernels/cuda/attention/problem.h"
#include "tests/kernels/gpu_support.h"

namespace stoker::testing {
namespace {

constexpr int kHeadDims[] = {64, 128, 256};
constexpr int kGroups[] = {1, 2, 3, 4, 5, 7, 8, 13, 16};

std::string describe(const Heads& heads) {
  return formatted("{} KV heads of size {}, group {}", heads.kv_heads, heads.head_dim, heads.group);
}

bool same_bits(const std::vector<Bf16>& left, const std::vector<Bf16>& right) {
  return std::ranges::equal(left, right, {}, &Bf16::bits, &Bf16::bits);
}

std::vector<Sequence> one_query_each(const std::vector<int32_t>& lengths) {
  std::vector<Sequence> sequences;
  sequences.reserve(lengths.size());
  for (const int32_t length : lengths) sequences.push_back({1, length});
  return sequences;
}

std::vector<int32_t> random_lengths(int count, int longest, int seed) {
  std::mt19937 random(seed);
  std::vector<int32_t> lengths(count);
  for (int32_t& length : lengths) length = random() % (longest + 1);
  return lengths;
}

class Prefill : public GpuTest, public ::testing::WithParamInterface<AttentionPath> {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (IsSkipped() || GetParam() == AttentionPath::kPortable) return;
    if (!AttentionProblem({64, 1}, {{1, 1}}, {}).make_attention().uses_hopper_prefill()) {
      GTEST_SKIP() << "this GPU or build has no Hopper kernel";
    }
  }

  static bool is_hopper(const Heads& heads) { return GetParam() == AttentionPath::kBest && heads.head_dim <= 128; }

  static void check_split(const Heads& heads, const std::vector<Sequence>& sequences,
                          const AttentionProblem::Options& options = {}) {
    EXPECT_EQ(check(heads, sequences, options).front().split.parts > 0, is_hopper(heads)) << describe(heads);
  }

  // Runs twice, because the second run starts from the workspace that the first left.
  static std::vector<PrefillGroup> check(const Heads& heads, const std::vector<Sequence>& sequences,
                                         const AttentionProblem::Options& options = {}) {
    SCOPED_TRACE(describe(heads));
    const AttentionProblem problem(heads, sequences, options);
    const PagedAttention attention = problem.make_attention(GetParam());
    EXPECT_EQ(attention.uses_hopper_prefill(), is_hopper(heads));
    const cuda::Stream stream;
    problem.prefill(attention, stream);
    const std::vector<Bf16> output = problem.take_output();
    EXPECT_TRUE(problem.is_right(output));
    problem.prefill(attention, stream);
    EXPECT_TRUE(same_bits(problem.take_output(), output));
    return problem.plan(attention);
  }
};

TEST_P(Prefill, PromptThatEndsInTheFirstBlockOfTheCache) {
  for (const int head_dim : kHeadDims) check({head_dim, 1, 1}, {{20, 20}}, {.layer = 0});
}

TEST_P(Prefill, LengthsAroundThePageAndTileSizes) {
  for (const int head_dim : kHeadDims) {
    check({head_dim, 1}, {{1, 1}, {63, 63}, {64, 64}, {65, 65}, {127, 127}, {128, 128}, {129, 129}, {193, 193}});
  }
}

TEST_P(Prefill, ChunksOfRaggedSequencesForEachGroupSize) {
  for (const int head_dim : kHeadDims) {
    for (const int group : kGroups) check({head_dim, group}, {{45, 45}, {1, 130}, {0, 7}, {30, 270}}, {.first_row = 3});
  }
}

TEST_P(Prefill, MoreSequencesThanAWarpHasLanesAndMoreTilesThanSms) {
  std::vector<Sequence> sequences;
  for (const int32_t length : random_lengths(150, 300, 1)) sequences.push_back({std::min(length, length % 4), length});
  for (const int head_dim : kHeadDims) check({head_dim, 2, 3}, sequences);
}

TEST_P(Prefill, ScoresTooLargeToExponentiate) {
  for (const int head_dim : kHeadDims) check({head_dim, 4, 1}, {{50, 700}}, {.query_deviation = 60});
}

TEST_P(Prefill, ContextWhoseHeadsDoNotFitInL2Together) { check({128, 1, 3}, {{3, 11000}}); }

TEST_P(Prefill, FewQueriesAfterALongContextAreSplit) {
  for (const int head_dim : kHeadDims) {
    for (const int group : {1, 4, 7, 16}) check_split({head_dim, group}, {{11, 2048 + 5}}, {.first_row = 3});
  }
}

TEST_P(Prefill, SplitSequencesAmongWholeOnes) {
  for (const int head_dim : kHeadDims) {
    check_split({head_dim, 4}, {{45, 45}, {2, 5000}, {0, 3000}, {1, 130}, {50, 1500}, {9, 300}});
  }
}

TEST_P(Prefill, SplitIntoMorePartsThanSms) {
  const attention::KeySplit split = check({64, 1, 8}, std::vector<Sequence>(9, {2, 4200})).front().split;
  EXPECT_EQ(split.parts > cuda::current_gpu().sm_count, GetParam() == AttentionPath::kBest) << split.parts;
}

TEST_P(Prefill, PartsWhoseScoresAreFarApart) {
  for (const int head_dim : kHeadDims) check_split({head_dim, 4, 1}, {{20, 3000}}, {.query_deviation = 60});
}

TEST_P(Prefill, WindowsThatBeginAnywhereInABlock) {
  for (const int head_dim : kHeadDims) {
    for (const int window : {1, 17, 64, 129, 300}) {
      check({head_dim, 1 + window % 4, 1}, {{200, 200}, {1, 130}, {70, 701}, {3, 3000}}, {.window = window});
    }
  }
}

TEST_P(Prefill, Fp8PagesAreWidenedInGroupsThatHaveRoom) {
  const std::vector<Sequence> sequences{{45, 45}, {1, 130}, {0, 7}, {9, 3000}, {30, 270}, {64, 64}, {2, 1500}};
  for (const int head_dim : kHeadDims) {
    for (const int window : {kNoWindow, 129}) {
      EXPECT_EQ(
          check({head_dim, 4}, sequences, {.first_row = 3, .window = window, .fp8 = true, .widened_pages = 47}).size(),
          4);
    }
    EXPECT_EQ(check({head_dim, 3}, sequences, {.fp8 = true, .widened_pages = 7 * 47}).size(), 1);
  }
}

INSTANTIATE_TEST_SUITE_P(Attention, Prefill, ::testing::Values(AttentionPath::kPortable, AttentionPath::kBest),
                         [](const auto& info) { return info.param == AttentionPath::kBest ? "Hopper" : "Portable"; });

// The parameter is whether the pages hold FP8.
class Decode : public GpuTest, public ::testing::WithParamInterface<bool> {
 protected:
  static void check(const Heads& heads, const std::vector<int32_t>& lengths, AttentionProblem::Options options = {}) {
    options.fp8 = GetParam();
    SCOPED_TRACE(describe(heads));
    const AttentionProblem problem(heads, one_query_each(lengths), options);
    const PagedAttention attention = problem.make_attention();
    const cuda::Stream stream;
    problem.decode(attention, stream);
    const std::vector<Bf16> output = problem.take_output();
    EXPECT_TRUE(problem.is_right(output));
    // These overlap, and must not disturb each other's workspace.
    for (int repeat = 0; repeat < 3; ++repeat) problem.decode(attention, stream);
    EXPECT_TRUE(same_bits(problem.take_output(), output));
  }
};

TEST_P(Decode, LengthsAroundThePageSizeForEachGroupSize) {
  for (const int head_dim : kHeadDims) {
    for (const int group : kGroups) check({head_dim, group}, {1, 15, 16, 17, 63, 64, 65, 128, 129, 700});
  }
}

TEST_P(Decode, PaddingRowsGiveZeros) {
  for (const int head_dim : kHeadDims) {
    check({head_dim, 4}, {0, 200, 0, 0, 5, 0});
    check({head_dim, 4}, {0});
  }
}

TEST_P(Decode, RaggedBatchWithSeveralHeadsInEachBlock) {
  for (const int head_dim : kHeadDims) check({head_dim, 3, 4}, random_lengths(100, 400, 2));
}

TEST_P(Decode, WindowsThatBeginAnywhereInAPage) {
  for (const int head_dim : kHeadDims) {
    for (const int window : {1, 17, 64, 129, 1000}) {
      check({head_dim, 3}, {1, 0, 17, 18, 64, 65, 128, 129, 130, 193, 700, 1063, 1064, 2500}, {.window = window});
    }
  }
}

TEST_P(Decode, LongestContextBesideShortOnes) { check({64, 2, 1}, {3, 128 * 1024, 70}); }

TEST_P(Decode, ScoresTooLargeToExponentiate) {
  for (const int head_dim : kHeadDims) check({head_dim, 4}, {3000, 90}, {.query_deviation = 60});
}

TEST_P(Decode, OneGraphServesChangingLengths) {
  constexpr int kSequences = 4;
  constexpr int kLongest = 1500;
  AttentionProblem problem({128, 4}, one_query_each(std::vector<int32_t>(kSequences, kLongest)), {.fp8 = GetParam()});
  const PagedAttention attention = problem.make_attention();
  const cuda::Stream stream;
  const cuda::Graph graph(stream, [&] { problem.decode(attention, stream); });
  for (const int longest : {kLongest, 2, 100, kLongest - 1}) {
    problem.set_lengths(random_lengths(kSequences, longest, longest));
    graph.launch(stream);
    EXPECT_TRUE(problem.is_right(problem.take_output()));
  }
}

TEST_P(Decode, TheCheckNoticesOneMissingKey) {
  AttentionProblem problem({128, 4}, {{1, 500}}, {.fp8 = GetParam()});
  const cuda::Stream stream;
  const PagedAttention attention = problem.make_attention();
  problem.set_lengths({499});
  problem.decode(attention, stream);
  problem.set_lengths({500});
  EXPECT_FALSE(problem.is_right(problem.take_output()));
}

INSTANTIATE_TEST_SUITE_P(Attention, Decode, ::testing::Bool(),
                         [](const auto& info) { return info.param ? "Fp8" : "Bf16"; });

std::string refusal(int heads, int kv_heads, int head_dim) {
  try {
    const PagedAttention attention({.layout = {1, kv_heads, head_dim}}, heads);
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::kBadInput) return error.what();
  }
  return "";
}

TEST(AttentionShape, UnsupportedOnesAreNamed) {
  EXPECT_NE(refusal(8, 2, 96).find("heads of size 96"), std::string::npos);
  EXPECT_NE(refusal(34, 2, 64).find("34 query heads and 2 KV heads"), std::string::npos);
  EXPECT_NE(refusal(9, 2, 64).find("9 query heads and 2 KV heads"), std::string::npos);
  EXPECT_NE(refusal(8, 0, 64).find("0 KV heads"), std::string::npos);
}

}  // namespace
}  // namespace stoker::testing
