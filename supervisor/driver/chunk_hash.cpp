#include "supervisor/driver/chunk_hash.h"

#include <cstring>
#include <random>

namespace stoker {

ChunkKey::ChunkKey(uint64_t secret) {
  std::mt19937_64 random(secret);
  for (auto& lane : seeds) lane = {random(), random()};
  multiplier = random() << 3 | 5;  // which gives the generators their full period
}

ChunkDigest hash_chunk(const std::byte* chunk, const ChunkKey& key) {
  auto lanes = key.seeds;
  ChunkDigest sum;
  for (size_t pair = 0; pair < kChunkBytes / 16; ++pair) {
    std::array<uint64_t, 2> words{};
    std::memcpy(words.data(), chunk + 16 * pair, 16);
    auto& [p, q] = lanes[pair % kHashLanes];
    const __uint128_t product = __uint128_t{words[0] + p} * (words[1] + q);
    sum.low += static_cast<uint64_t>(product);
    sum.high += static_cast<uint64_t>(product >> 64);
    p = p * key.multiplier + 1;
    q = q * key.multiplier + 1;
  }
  return sum;
}

std::vector<int64_t> store_slots(const std::vector<ChunkDigest>& digests, uint64_t secret) {
  const ChunkDigest of_zeros = hash_chunk(std::vector<std::byte>(kChunkBytes).data(), ChunkKey(secret));
  std::vector<int64_t> slots;
  slots.reserve(digests.size());
  int64_t stored = 0;
  for (const ChunkDigest& digest : digests) slots.push_back(digest == of_zeros ? -1 : stored++);
  return slots;
}

}  // namespace stoker
