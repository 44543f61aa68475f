#include "supervisor/driver/chunk_kernels.h"

#include <algorithm>

#include "base/file.h"
#include "base/finally.h"
#include "base/log.h"
#include "base/mapping.h"
#include "base/parallel.h"

namespace stoker {
namespace {

// A launch takes at most this many chunks: 32 GiB. Between two, other processes get their turn.
constexpr size_t kChunksAtOnce = 16384;
constexpr uint64_t kSeedsAt = 0;
constexpr uint64_t kListAt = sizeof(ChunkKey::seeds);
constexpr uint64_t kDigestsAt = kListAt + kChunksAtOnce * sizeof(std::byte*);
constexpr uint64_t kScratchBytes = kDigestsAt + kChunksAtOnce * sizeof(ChunkDigest);
constexpr int kReadingThreads = 12;

static_assert(kHashLanes == 512 && kChunkBytes == 64 * 4 * 8192, "the kernels' strides and counts");

// As text, so that the copier builds without a CUDA toolkit. A block takes one chunk, and a thread is one lane of the
// hash. Each thread has four loads in flight, which is what it takes to reach the memory's rate.
constexpr const char* kChunkKernels = R"(
.version 7.0
.target sm_70
.address_size 64

.visible .entry hash(.param .u64 chunks, .param .u64 seeds, .param .u64 key_multiplier, .param .u64 digests)
.maxntid 512, 1, 1 {
  .reg .pred more;
  .reg .u32 block, lane, count, half<4>;
  .reg .u64 at, offset, multiplier, p, q, low, high, other, a<4>, b<4>;
  mov.u32 block, %ctaid.x;
  mov.u32 lane, %tid.x;
  ld.param.u64 multiplier, [key_multiplier];
  ld.param.u64 at, [seeds];
  mul.wide.u32 offset, lane, 16;
  add.u64 at, at, offset;
  ld.global.v2.u64 {p, q}, [at];
  ld.param.u64 at, [chunks];
  mad.wide.u32 at, block, 8, at;
  ld.global.u64 at, [at];
  add.u64 at, at, offset;
  mov.u64 low, 0;
  mov.u64 high, 0;
  mov.u32 count, 64;
next:
  ld.global.nc.v2.u64 {a0, b0}, [at];
  ld.global.nc.v2.u64 {a1, b1}, [at + 8192];
  ld.global.nc.v2.u64 {a2, b2}, [at + 16384];
  ld.global.nc.v2.u64 {a3, b3}, [at + 24576];
  add.u64 a0, a0, p; add.u64 b0, b0, q;
  mad.lo.u64 low, a0, b0, low; mad.hi.u64 high, a0, b0, high;
  mad.lo.u64 p, p, multiplier, 1; mad.lo.u64 q, q, multiplier, 1;
  add.u64 a1, a1, p; add.u64 b1, b1, q;
  mad.lo.u64 low, a1, b1, low; mad.hi.u64 high, a1, b1, high;
  mad.lo.u64 p, p, multiplier, 1; mad.lo.u64 q, q, multiplier, 1;
  add.u64 a2, a2, p; add.u64 b2, b2, q;
  mad.lo.u64 low, a2, b2, low; mad.hi.u64 high, a2, b2, high;
  mad.lo.u64 p, p, multiplier, 1; mad.lo.u64 q, q, multiplier, 1;
  add.u64 a3, a3, p; add.u64 b3, b3, q;
  mad.lo.u64 low, a3, b3, low; mad.hi.u64 high, a3, b3, high;
  mad.lo.u64 p, p, multiplier, 1; mad.lo.u64 q, q, multiplier, 1;
  add.u64 at, at, 32768;
  sub.u32 count, count, 1;
  setp.ne.u32 more, count, 0;
  @more bra next;

  mov.u32 count, 16;
fold:
  mov.b64 {half0, half1}, low;
  mov.b64 {half2, half3}, high;
  shfl.sync.bfly.b32 half0, half0, count, 31, -1;
  shfl.sync.bfly.b32 half1, half1, count, 31, -1;
  shfl.sync.bfly.b32 half2, half2, count, 31, -1;
  shfl.sync.bfly.b32 half3, half3, count, 31, -1;
  mov.b64 other, {half0, half1};
  add.u64 low, low, other;
  mov.b64 other, {half2, half3};
  add.u64 high, high, other;
  shr.u32 count, count, 1;
  setp.ne.u32 more, count, 0;
  @more bra fold;

  and.b32 lane, lane, 31;
  setp.ne.u32 more, lane, 0;
  @more ret;
  ld.param.u64 at, [digests];
  mad.wide.u32 at, block, 16, at;
  red.global.add.u64 [at], low;
  red.global.add.u64 [at + 8], high;
  ret;
}

.visible .entry zero(.param .u64 chunks) .maxntid 512, 1, 1 {
  .reg .pred more;
  .reg .u32 block, lane, count;
  .reg .u64 to, nothing;
  mov.u32 block, %ctaid.x;
  mov.u32 lane, %tid.x;
  ld.param.u64 to, [chunks];
  mad.wide.u32 to, block, 8, to;
  ld.global.u64 to, [to];
  mad.wide.u32 to, lane, 16, to;
  mov.u64 nothing, 0;
  mov.u32 count, 64;
next:
  st.global.v2.u64 [to], {nothing, nothing};
  st.global.v2.u64 [to + 8192], {nothing, nothing};
  st.global.v2.u64 [to + 16384], {nothing, nothing};
  st.global.v2.u64 [to + 24576], {nothing, nothing};
  add.u64 to, to, 32768;
  sub.u32 count, count, 1;
  setp.ne.u32 more, count, 0;
  @more bra next;
  ret;
})";

cu::Address address_in_gpu(const void* memory) { return reinterpret_cast<cu::Address>(memory); }

}  // namespace

ChunkKernels::ChunkKernels(const GpuMover& gpu) : gpu_(gpu) {
  const CurrentContext current(gpu_.context());
  cu::Module module = nullptr;  // it ends with the context
  if (const cu::Result result = cu::load_module.attempt(&module, kChunkKernels); result != cu::kSuccess) {
    log_info("cannot compile the kernels that check slabs, so that will be slower: {}", cu::describe(result));
    return;
  }
  cu::allocate_plainly(&scratch_, kScratchBytes);
  cu::find_function(&zero_, module, "zero");
  cu::find_function(&hash_, module, "hash");
}

template <typename Item>
cu::Address ChunkKernels::upload(std::span<const Item> items, uint64_t offset) const {
  cu::copy(scratch_ + offset, address_in_gpu(std::as_bytes(items).data()), items.size_bytes());
  return scratch_ + offset;
}

std::vector<ChunkDigest> ChunkKernels::hash(std::span<std::byte* const> chunks, uint64_t secret) {
  const CurrentContext current(gpu_.context());
  ChunkKey key(secret);
  std::vector<ChunkDigest> digests(chunks.size());
  if (!compiled()) {
    std::vector<std::byte> here(kChunkBytes);
    for (size_t i = 0; i < chunks.size(); ++i) {
      cu::copy(address_in_gpu(here.data()), address_in_gpu(chunks[i]), kChunkBytes);
      digests[i] = hash_chunk(here.data(), key);
    }
    return digests;
  }
  const std::scoped_lock lock(scratch_in_use_);
  cu::Address seeds = upload(std::span(std::as_const(key.seeds).data(), kHashLanes), kSeedsAt);
  for (size_t first = 0; first < chunks.size(); first += kChunksAtOnce) {
    const size_t count = std::min(kChunksAtOnce, chunks.size() - first);
    cu::Address list = upload(chunks.subspan(first, count), kListAt);
    cu::Address sums = upload(std::span<const ChunkDigest>(digests).subspan(first, count), kDigestsAt);  // zeros
    std::array<void*, 4> arguments{&list, &seeds, &key.multiplier, &sums};
    cu::launch(hash_, count, 1, 1, kHashLanes, 1, 1, 0, nullptr, arguments.data(), nullptr);
    cu::copy(address_in_gpu(&digests[first]), sums, count * sizeof(ChunkDigest));
  }
  return digests;
}

void ChunkKernels::zero(std::span<std::byte* const> chunks) {
  const CurrentContext current(gpu_.context());
  if (!compiled()) {
    const std::vector<std::byte> zeros(kChunkBytes);
    for (std::byte* chunk : chunks) cu::copy(address_in_gpu(chunk), address_in_gpu(zeros.data()), kChunkBytes);
    return cu::synchronize();
  }
  const std::scoped_lock lock(scratch_in_use_);
  for (size_t first = 0; first < chunks.size(); first += kChunksAtOnce) {
    const size_t count = std::min(kChunksAtOnce, chunks.size() - first);
    cu::Address list = upload(chunks.subspan(first, count), kListAt);
    std::array<void*, 1> arguments{&list};
    cu::launch(zero_, count, 1, 1, kHashLanes, 1, 1, 0, nullptr, arguments.data(), nullptr);
    cu::synchronize();
  }
}

void ChunkKernels::read(int file, std::span<const Read> reads) const {
  if (reads.empty()) return;
  const CurrentContext current(gpu_.context());
  const int threads = std::min(kReadingThreads, usable_cores());
  const Mapping buffers = Mapping::anonymous(threads * kChunkBytes);
  cu::pin.attempt(buffers.data(), buffers.size(), 0);  // without, it is only slower
  const Finally unpin([&buffers] { cu::unpin.attempt(buffers.data()); });
  parallel_for(reads.size(), threads, [&](size_t index, int thread) {
    const std::span buffer(buffers.data() + thread * kChunkBytes, kChunkBytes);
    read_exactly_at(file, buffer, reads[index].offset, "the baseline");
    const CurrentContext in_this_thread(gpu_.context());
    cu::copy(address_in_gpu(reads[index].to), address_in_gpu(buffer.data()), kChunkBytes);
  });
  cu::synchronize();
}

}  // namespace stoker
