#include "kernels/cuda/attention/key_split.h"

#include <algorithm>

#include "base/units.h"

namespace stoker::attention {
namespace {

// Costs are in the time that an SM takes for one block of keys.
constexpr double kPartCost = 1;   // loading the queries and storing the output
constexpr double kMergeCost = 2;  // one more kernel
constexpr int kLeastPartBlocks = 2;

class Estimate {
 public:
  Estimate(std::span<const PrefillSequence> sequences, const TileGeometry& geometry)
      : sequences_(sequences), geometry_(geometry) {}

  KeySplit with_parts_of(int blocks) const {
    KeySplit split{.part_blocks = blocks};
    for (const PrefillSequence& sequence : sequences_) {
      if (split.parts_of(sequence) > 1) split.parts += all_parts(split, sequence);
    }
    return split;
  }

  // The long parts run in rounds, and the short ones fill the gaps.
  double cost(const KeySplit& split) const {
    double longest = 0;
    for (const PrefillSequence& sequence : sequences_) longest = std::max(longest, part_cost(split, sequence));
    double total = 0;
    int long_parts = 0;
    for (const PrefillSequence& sequence : sequences_) {
      total += all_parts(split, sequence) * part_cost(split, sequence);
      if (2 * part_cost(split, sequence) > longest) long_parts += all_parts(split, sequence);
    }
    const auto rounds = static_cast<double>(divide_up(long_parts, geometry_.sms));
    return std::max(rounds * longest, total / geometry_.sms) + (split.parts > 0 ? kMergeCost : 0);
  }

 private:
  int all_parts(const KeySplit& split, const PrefillSequence& sequence) const {
    const auto tiles = static_cast<int>(divide_up(sequence.queries, geometry_.tile_tokens));
    return tiles * geometry_.kv_heads * split.parts_of(sequence);
  }

  static double part_cost(const KeySplit& split, const PrefillSequence& sequence) {
    if (sequence.queries == 0) return 0;
    const int mean_keys = sequence.length - sequence.queries / 2;
    return static_cast<double>(divide_up(divide_up(mean_keys, kBlockKeys), split.parts_of(sequence))) + kPartCost;
  }

  std::span<const PrefillSequence> sequences_;
  TileGeometry geometry_;
};

}  // namespace

KeySplit choose_key_split(std::span<const PrefillSequence> sequences, const TileGeometry& geometry) {
  int most_blocks = 0;
  for (const auto [queries, length] : sequences) {
    if (queries > 0) most_blocks = std::max(most_blocks, (length - queries) / kBlockKeys);
  }
  const Estimate estimate(sequences, geometry);
  KeySplit best;
  double least_cost = estimate.cost(best);
  for (int parts = 2; parts * kLeastPartBlocks <= most_blocks; ++parts) {
    const KeySplit split = estimate.with_parts_of(static_cast<int>(divide_up(most_blocks, parts)));
    if (split.parts > kMaxSplitParts) break;
    if (const double cost = estimate.cost(split); cost < least_cost) {
      best = split;
      least_cost = cost;
    }
  }
  return best;
}

}  // namespace stoker::attention
