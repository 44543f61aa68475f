#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <tuple>
#include <vector>

#include "base/units.h"

// The keyed 128-bit hash by which a slab's chunks are compared with their baseline.
//
// It is NH, the hash of UMAC and VMAC, on 64-bit words: the sum of (a + p) * (b + q) over a chunk's pairs of words. The
// low and the high halves of the products are summed apart. Pair i belongs to lane i % kHashLanes, and each lane draws
// its p and q from a linear congruential generator of its own. The generators' seeds and multiplier come from the key.

namespace stoker {

inline constexpr uint64_t kChunkBytes = 2 * kMiB;
inline constexpr int kHashLanes = 512;

struct ChunkDigest {
  uint64_t low = 0;
  uint64_t high = 0;
  bool operator==(const ChunkDigest&) const = default;
  static auto fields(auto& m) { return std::tie(m.low, m.high); }
};

struct ChunkKey {
  explicit ChunkKey(uint64_t secret);

  std::array<std::array<uint64_t, 2>, kHashLanes> seeds{};  // each lane's first p and q
  uint64_t multiplier = 0;                                  // the generators' increment is 1
};

// The reference for the copier's kernel.
ChunkDigest hash_chunk(const std::byte* chunk, const ChunkKey& key);

// Where the baseline's store has each chunk, counted in chunks. Those that are all zero are not stored, and have -1.
std::vector<int64_t> store_slots(const std::vector<ChunkDigest>& digests, uint64_t secret);

}  // namespace stoker
