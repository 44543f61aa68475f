#include "kernels/cuda/attention/key_split.h"

#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "base/units.h"

namespace stoker::attention {
namespace {

constexpr TileGeometry kLlamaOnHopper{.tile_tokens = 32, .kv_heads = 8, .sms = 132};

int parts_for(const std::vector<PrefillSequence>& sequences) {
  return choose_key_split(sequences, kLlamaOnHopper).parts;
}

TEST(KeySplit, AChunkAfterALongContextFillsOneRoundOfSms) {
  EXPECT_EQ(parts_for({{2, 32768}}), 128);
  EXPECT_EQ(parts_for({{128, 16384}}), 128);
  EXPECT_EQ(parts_for({{160, 16384}}), 120);
}

TEST(KeySplit, TilesForJustOverHalfTheSmsTakeSeveralRounds) { EXPECT_GT(parts_for({{288, 16384}}), 132); }

TEST(KeySplit, NothingIsSplitWithoutAGain) {
  EXPECT_EQ(parts_for({}), 0);
  EXPECT_EQ(parts_for({{2048, 2048}}), 0);
  EXPECT_EQ(parts_for({{16, 300}}), 0);
  EXPECT_EQ(parts_for({{512, 16384}}), 0);
  EXPECT_EQ(parts_for({{0, 16384}, {16, 16}}), 0);
}

TEST(KeySplit, ALongContextAmongManyNewPromptsIsSplitAlone) {
  std::vector<PrefillSequence> sequences(15, {128, 128});
  sequences.push_back({20, 30000});
  const KeySplit split = choose_key_split(sequences, kLlamaOnHopper);
  EXPECT_EQ(split.parts_of(sequences.front()), 1);
  EXPECT_GE(split.parts_of(sequences.back()), 8);
}

TEST(KeySplit, RandomBatchesFitTheWorkspaceAndHaveNoEmptyPart) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): runs must repeat
  const auto up_to = [&](int most) { return static_cast<int>(random() % (most + 1)); };
  int splits = 0;
  for (int round = 0; round < 2000; ++round) {
    const TileGeometry geometry{8 + up_to(184), 1 + up_to(15), 8 + up_to(124)};
    std::vector<PrefillSequence> sequences(up_to(6));
    for (auto& [queries, length] : sequences) {
      queries = up_to(1 << up_to(10));
      length = queries + up_to(1 << up_to(17));
    }
    const KeySplit split = choose_key_split(sequences, geometry);
    uint64_t slots = 0;
    for (const PrefillSequence& sequence : sequences) {
      const int parts = split.parts_of(sequence);
      if (parts == 1) continue;
      EXPECT_LE(parts * kBlockKeys, sequence.length - sequence.queries);
      slots += divide_up(sequence.queries, geometry.tile_tokens) * geometry.kv_heads * parts;
    }
    EXPECT_EQ(split.parts, slots);
    EXPECT_LE(slots, kMaxSplitParts);
    splits += slots > 0 ? 1 : 0;
  }
  EXPECT_GT(splits, 200);
}

}  // namespace
}  // namespace stoker::attention
