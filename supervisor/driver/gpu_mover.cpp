#include "supervisor/driver/gpu_mover.h"

#include <algorithm>
#include <array>

#include "base/log.h"
#include "base/units.h"

namespace stoker {
namespace {

constexpr uint64_t kPieceBytes = 64 * kMiB;  // between two, other processes get their turn
// An H200 zeroes 134 GB in 0.31 s.
constexpr uint64_t kZeroedBytesPerMicrosecond = 400'000;
constexpr uint64_t kLeastAllocationBytes = 2 * kMiB;

constexpr uint64_t kWordBytes = 16;
constexpr unsigned kBlocks = 32;
constexpr unsigned kThreads = 1024;

// As text, so that the copier builds without a CUDA toolkit.
constexpr const char* kKernel = R"(
.version 7.0
.target sm_70
.address_size 64
.visible .entry fetch(.param .u64 from, .param .u64 to, .param .u64 bytes) {
  .reg .pred done;
  .reg .u32 block, blocks, thread, threads, word<4>;
  .reg .u64 source, target, size, offset, step, address;
  ld.param.u64 source, [from];
  ld.param.u64 target, [to];
  ld.param.u64 size, [bytes];
  mov.u32 block, %ctaid.x;
  mov.u32 blocks, %nctaid.x;
  mov.u32 thread, %tid.x;
  mov.u32 threads, %ntid.x;
  mad.lo.u32 thread, block, threads, thread;
  mul.lo.u32 threads, blocks, threads;
  mul.wide.u32 offset, thread, 16;
  mul.wide.u32 step, threads, 16;
next:
  setp.ge.u64 done, offset, size;
  @done ret;
  add.u64 address, source, offset;
  ld.global.v4.u32 {word0, word1, word2, word3}, [address];
  add.u64 address, target, offset;
  st.global.v4.u32 [address], {word0, word1, word2, word3};
  add.u64 offset, offset, step;
  bra next;
})";

int find_gpu(const std::string& uuid) {
  cu::init(0);
  int count = 0;
  cu::device_count(&count);
  for (int index = 0; index < count; ++index) {
    cu::Device device = 0;
    cu::Uuid found{};
    cu::device_at(&device, index);
    cu::device_uuid(&found, device);
    if (uuid.ends_with(cu::format_uuid(found).substr(3))) return index;  // after "GPU" or "MIG"
  }
  fail("the driver no longer has {}", uuid);
}

cu::Address address_of(const std::byte* memory) { return reinterpret_cast<cu::Address>(memory); }

}  // namespace

std::vector<Span> pieces_of(const std::vector<Span>& spans, uint64_t piece_bytes) {
  std::vector<Span> pieces;
  for (const Span& span : spans) {
    for (uint64_t done = 0; done < span.bytes; done += piece_bytes) {
      pieces.push_back({span.from + done, span.to + done, std::min(piece_bytes, span.bytes - done)});
    }
  }
  return pieces;
}

GpuMover::GpuMover(const std::string& uuid) : index_(find_gpu(uuid)), context_(index_) {
  // Its kernel needs none of these, and they take half of a context's memory.
  const CurrentContext current(context_);
  for (const int limit : {cu::kStackLimit, cu::kPrintfLimit, cu::kHeapLimit}) cu::set_limit.attempt(limit, 0);
  cu::Module module = nullptr;  // it ends with the context
  cu::Result result = cu::load_module.attempt(&module, kKernel);
  if (result == cu::kSuccess) result = cu::find_function.attempt(&kernel_, module, "fetch");
  if (result != cu::kSuccess) {
    log_info("cannot compile the copier's kernel, so swaps will be slower: {}", cu::describe(result));
  }
}

uint64_t GpuMover::move(const std::byte* from, std::byte* to, const std::vector<Span>& spans, bool from_pinned) const {
  const CurrentContext current(context_);
  uint64_t fetched_bytes = 0;
  for (const Span& piece : pieces_of(spans, kPieceBytes)) {
    if (from_pinned && Clock::now() < zeroed_at_.load() && fetch(from + piece.from, to + piece.to, piece.bytes)) {
      fetched_bytes += piece.bytes;
    } else {
      cu::copy(address_of(to + piece.to), address_of(from + piece.from), piece.bytes);
    }
  }
  cu::synchronize();
  return fetched_bytes;
}

bool GpuMover::fetch(const std::byte* from, std::byte* to, uint64_t bytes) const {
  if (kernel_ == nullptr || (address_of(from) | address_of(to) | bytes) % kWordBytes != 0) return false;
  cu::Address source = 0;
  if (cu::address_of_pinned.attempt(&source, const_cast<std::byte*>(from), 0) != cu::kSuccess) return false;
  std::array<void*, 3> arguments{&source, static_cast<void*>(&to), &bytes};
  cu::launch(kernel_, kBlocks, 1, 1, kThreads, 1, 1, 0, nullptr, arguments.data(), nullptr);
  cu::synchronize();
  return true;
}

Instant GpuMover::note_freed(uint64_t bytes) {
  const Instant end =
      std::max(zeroed_at_.load(), Clock::now()) + std::chrono::microseconds(bytes / kZeroedBytesPerMicrosecond);
  zeroed_at_ = end;
  return end;
}

void GpuMover::reclaim() const {
  const CurrentContext current(context_);
  const cu::AllocationProperties properties{.location = {.id = index_}};
  cu::Allocation allocation = 0;
  if (cu::allocate.attempt(&allocation, kLeastAllocationBytes, &properties, 0) == cu::kSuccess) {
    cu::release_allocation.attempt(allocation);
  }
}

}  // namespace stoker
