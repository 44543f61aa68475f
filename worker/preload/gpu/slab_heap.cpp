#include "worker/preload/gpu/slab_heap.h"

#include <unistd.h>

#include "base/units.h"
#include "worker/preload/gpu/gate.h"

namespace stoker {
namespace {

// Each slab costs a recovery some calls to the driver, and a smaller allocation costs the checkpoint little.
constexpr uint64_t kLeastSlabBytes = 8 * kMiB;
constexpr uint64_t kGranuleBytes = 2 * kMiB;

}  // namespace

SlabHeap& SlabHeap::of_this_process() {
  static SlabHeap& heap = *new SlabHeap;
  return heap;
}

// Retaining the primary context would create it, so that waits until the program has one.
bool SlabHeap::in_primary_context() {
  cu::Context current = nullptr;
  if (cu::current_context.attempt(&current) != cu::kSuccess || current == nullptr) return false;
  if (!context_) {
    unsigned flags = 0;
    int active = 0;
    size_t granule = 0;
    const bool usable = cu::primary_context_state.attempt(0, &flags, &active) == cu::kSuccess && active != 0 &&
                        cu::granularity.attempt(&granule, &properties_, cu::kMinimumGranularity) == cu::kSuccess &&
                        granule == kGranuleBytes;
    if (!usable) return false;
    context_.emplace(0);
    start_slab_thread();
  }
  return current == context_->get();
}

void SlabHeap::map(cu::Address address, const Allocation& allocation) const {
  const cu::Access access{.location = properties_.location, .flags = cu::kReadWrite};
  cu::map(address, allocation.bytes, 0, allocation.handle, 0);
  cu::set_access(address, allocation.bytes, &access, 1);
}

std::optional<cu::Result> SlabHeap::allocate(cu::Address* address, uint64_t bytes) {
  if (bytes < kLeastSlabBytes || bytes > UINT64_MAX - kGranuleBytes || address == nullptr) return std::nullopt;
  const GatePass pass;
  const std::scoped_lock lock(mutex_);
  Allocation allocation{round_up(bytes, kGranuleBytes)};
  cu::Address start = 0;
  try {
    if (!in_primary_context()) return std::nullopt;
    const cu::Result result = cu::allocate.attempt(&allocation.handle, allocation.bytes, &properties_, 0);
    if (result == cu::kOutOfMemory) return result;
    cu::check(result, cu::allocate.symbol);
    cu::reserve_addresses(&start, allocation.bytes, 0, 0, 0);
    map(start, allocation);
  } catch (const Error&) {
    if (start != 0) cu::unmap.attempt(start, allocation.bytes);
    if (start != 0) cu::free_addresses.attempt(start, allocation.bytes);
    if (allocation.handle != 0) cu::release_allocation.attempt(allocation.handle);
    return std::nullopt;
  }
  allocations_[*address = start] = allocation;
  return cu::kSuccess;
}

bool SlabHeap::free(cu::Address address) {
  {
    const GatePass pass;
    const std::scoped_lock lock(mutex_);
    const auto entry = allocations_.extract(address);
    if (!entry) return false;
    const CurrentContext current(*context_);
    cu::synchronize.attempt();  // as the driver's own call does
    cu::unmap.attempt(address, entry.mapped().bytes);
    cu::release_allocation.attempt(entry.mapped().handle);
    cu::free_addresses.attempt(address, entry.mapped().bytes);
  }
  report_freed_slab(address);
  return true;
}

void SlabHeap::free_all() {
  std::unique_lock lock(mutex_);
  const std::map<cu::Address, Allocation> all = allocations_;
  lock.unlock();
  for (const auto& [address, allocation] : all) free(address);
}

bool SlabHeap::contains(cu::Address address) {
  const std::scoped_lock lock(mutex_);
  const auto next = allocations_.upper_bound(address);
  return next != allocations_.begin() && address - std::prev(next)->first < std::prev(next)->second.bytes;
}

void SlabHeap::share(bool keep_mapped, const std::function<void(Slab)>& give) {
  if (!keep_mapped) close_gate();
  const std::scoped_lock lock(mutex_);
  detached_ = !keep_mapped && !allocations_.empty();
  if (!keep_mapped && !detached_) open_gate();  // nothing will be attached
  if (allocations_.empty()) return;
  const CurrentContext current(*context_);
  if (detached_) cu::synchronize();
  for (auto& [address, allocation] : allocations_) {
    int fd = -1;
    if (!allocation.imported) cu::export_allocation(&fd, allocation.handle, cu::kPosixDescriptor, 0);
    give({::getpid(), address, allocation.bytes, UniqueFd(fd)});
    if (keep_mapped) continue;
    cu::unmap(address, allocation.bytes);
    cu::release_allocation(std::exchange(allocation.handle, 0));
  }
}

void SlabHeap::attach(const Slab& slab) {
  const std::scoped_lock lock(mutex_);
  const auto found = allocations_.find(slab.address);
  if (found == allocations_.end() || found->second.bytes != slab.bytes || found->second.handle != 0)
    fail("it has no detached slab of {} bytes at {:#x}", slab.bytes, slab.address);
  const CurrentContext current(*context_);
  cu::import_allocation(&found->second.handle, reinterpret_cast<void*>(intptr_t{slab.fd.get()}), cu::kPosixDescriptor);
  found->second.imported = true;
  map(slab.address, found->second);
}

void SlabHeap::finish_attaching() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [address, allocation] : allocations_) {
    if (allocation.handle == 0) fail("it was given no memory for its slab at {:#x}", address);
  }
  if (std::exchange(detached_, false)) open_gate();
}

}  // namespace stoker
