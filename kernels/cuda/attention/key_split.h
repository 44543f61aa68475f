#pragma once

#include <cstddef>
#include <span>

// A few queries at the end of a long context make too few tiles for the SMs. Each of their tiles is then computed in
// parts, over equal runs of its keys, and the parts are merged. This chooses how long a run is.

namespace stoker::attention {

inline constexpr int kBlockKeys = 128;
inline constexpr int kMaxSplitParts = 400;                             // three rounds of an H100's SMs
inline constexpr size_t kPartBytes = 128 * (128 + 1) * sizeof(float);  // the largest tile's outputs and sums
inline constexpr size_t kSplitWorkspaceBytes = kMaxSplitParts * kPartBytes;

struct PrefillSequence {
  int queries = 0;
  int length = 0;  // counting the queries' own tokens
};

struct KeySplit {
  int part_blocks = 0;             // of the keys before the queries, the most that a part has; 0 splits nothing
  int parts = 0;                   // of all the tiles that are split
  std::byte* workspace = nullptr;  // kSplitWorkspaceBytes of device memory, aligned to 16

  // How many parts each tile of the sequence has. None of them is empty.
  constexpr int parts_of(PrefillSequence sequence) const {
    const int blocks = (sequence.length - sequence.queries) / kBlockKeys;
    return part_blocks == 0 || blocks == 0 ? 1 : (blocks + part_blocks - 1) / part_blocks;
  }
};

struct TileGeometry {
  int tile_tokens = 0;
  int kv_heads = 0;
  int sms = 0;
};

// The split that should finish first. Its workspace is not set.
KeySplit choose_key_split(std::span<const PrefillSequence> sequences, const TileGeometry& geometry);

}  // namespace stoker::attention
