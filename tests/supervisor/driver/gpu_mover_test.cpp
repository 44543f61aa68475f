#include "supervisor/driver/gpu_mover.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

#include "base/file.h"
#include "base/units.h"
#include "supervisor/driver/chunk_kernels.h"
#include "tests/kernels/gpu_support.h"

namespace stoker {
namespace {

class GpuMoverTest : public testing::GpuTest {
 protected:
  static constexpr uint64_t kBytes = 70 * kMiB;
  static constexpr uint64_t kFreedBytes = uint64_t{1} << 50;  // enough to outlast the test
  static constexpr uint64_t kAlignedBytes = 16 + 65 * kMiB + 48;

  static std::string first_gpu() {
    cu::init(0);
    cu::Uuid uuid{};
    cu::device_uuid(&uuid, 0);
    return cu::format_uuid(uuid);
  }

  // Moves spans with gaps between them, of which only the first two suit the kernel. Returns what move() does.
  static uint64_t check(const GpuMover& mover, bool pinned) {
    const std::vector<Span> spans{
        {32, 16, 16}, {kMiB, 2 * kMiB, 65 * kMiB + 48}, {100, 4096, 64}, {256, 8200, 64}, {512, 16384, 1001}};
    std::vector<Bf16> values = testing::random_bf16(kBytes / sizeof(Bf16), 1);
    const auto* from = reinterpret_cast<const std::byte*>(values.data());
    std::vector<std::byte> expected(kBytes);
    const auto to = cuda::to_device(expected);
    for (const Span& span : spans) std::memcpy(&expected[span.to], from + span.from, span.bytes);

    if (pinned) cu::pin(values.data(), kBytes, 0);
    const uint64_t fetched_bytes = mover.move(from, to.data(), spans, pinned);
    if (pinned) cu::unpin(values.data());
    EXPECT_EQ(std::memcmp(cuda::to_host(to).data(), expected.data(), kBytes), 0);
    return fetched_bytes;
  }
};

TEST_F(GpuMoverTest, TheKernelFetchesOnlyWhileMemoryIsBeingZeroed) {
  GpuMover mover(first_gpu());
  EXPECT_EQ(check(mover, true), 0);
  mover.note_freed(kFreedBytes);
  EXPECT_EQ(check(mover, true), kAlignedBytes);
  EXPECT_EQ(check(mover, false), 0);
}

TEST_F(GpuMoverTest, ReclaimingKeepsNoMemory) {
  const GpuMover mover(first_gpu());
  size_t before = 0;
  size_t after = 0;
  size_t total = 0;
  cuda::check(cudaMemGetInfo(&before, &total), "ask for the free memory");
  for (int i = 0; i < 100; ++i) mover.reclaim();
  cuda::check(cudaMemGetInfo(&after, &total), "ask for the free memory");
  EXPECT_GT(after + 100 * kMiB, before);
}

TEST_F(GpuMoverTest, ChunksAreHashedAsTheReferenceDoesZeroedAndReadFromAFile) {
  const GpuMover mover(first_gpu());
  ChunkKernels kernels(mover);
  ASSERT_TRUE(kernels.compiled());
  std::vector<Bf16> values = testing::random_bf16(3 * kChunkBytes / sizeof(Bf16), 2);
  auto* host = reinterpret_cast<std::byte*>(values.data());
  const auto device = cuda::to_device(std::vector<std::byte>(2 * kChunkBytes, std::byte{1}));
  const std::vector<std::byte*> chunks{device.data(), device.data() + kChunkBytes};
  const std::vector<std::byte> zeros(kChunkBytes);
  const ChunkKey key(99);

  const UniqueFd file = make_memfd("chunks", 0);
  write_all(file.get(), {reinterpret_cast<const char*>(host), 3 * kChunkBytes}, "chunks");
  for (const size_t filled : {0, 1}) {
    const uint64_t offset = (1 + filled) * kChunkBytes;
    kernels.read(file.get(), std::vector<ChunkKernels::Read>{{offset, chunks[filled]}});
    kernels.zero(std::span(chunks).subspan(1 - filled, 1));
    const std::vector<ChunkDigest> digests = kernels.hash(chunks, 99);
    EXPECT_EQ(digests[filled], hash_chunk(host + offset, key));
    EXPECT_EQ(digests[1 - filled], hash_chunk(zeros.data(), key));
  }
}

}  // namespace
}  // namespace stoker
