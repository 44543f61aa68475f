#include "supervisor/driver/chunk_hash.h"

#include <gtest/gtest.h>

#include <random>

namespace stoker {
namespace {

TEST(ChunkHash, AFlippedBitOrAMovedBlockChangesTheDigest) {
  for (uint64_t seed = 0; seed < 20; ++seed) {
    std::mt19937_64 random(seed);
    const ChunkKey key(random());
    std::vector<std::byte> chunk(kChunkBytes);
    const ChunkDigest zeros = hash_chunk(chunk.data(), key);
    const size_t at = random() % kChunkBytes;
    chunk[at] = std::byte{1} << (random() % 8);
    const ChunkDigest flipped = hash_chunk(chunk.data(), key);
    EXPECT_NE(flipped, zeros) << seed;
    EXPECT_NE(hash_chunk(chunk.data(), ChunkKey(random())), flipped) << seed;
    // To the other word of the pair, to another lane, and to the same lane's next pair.
    for (const size_t distance : {8, 16, 16 * kHashLanes}) {
      std::swap(chunk[at], chunk[at ^ distance]);
      EXPECT_NE(hash_chunk(chunk.data(), key), flipped) << seed;
      std::swap(chunk[at], chunk[at ^ distance]);
    }
  }
}

TEST(ChunkHash, OnlyChunksThatAreNotZeroAreStored) {
  const ChunkDigest zeros = hash_chunk(std::vector<std::byte>(kChunkBytes).data(), ChunkKey(7));
  EXPECT_EQ(store_slots({zeros, {1, 2}, zeros, {3, 4}}, 7), (std::vector<int64_t>{-1, 0, -1, 1}));
}

}  // namespace
}  // namespace stoker
