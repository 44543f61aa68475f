#include "worker/preload/gpu/slab_heap.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "base/text.h"
#include "base/units.h"
#include "worker/preload/gpu/gate.h"

namespace stoker {
namespace {

// Each slab costs a recovery some calls to the driver, and a smaller allocation costs the checkpoint little. But ranks
// can share only slabs across a checkpoint, and PyTorch's smallest block is one granule.
constexpr uint64_t kLeastSlabBytes = 8 * kMiB;
constexpr uint64_t kGranuleBytes = 2 * kMiB;

const std::string& gpus_of_ranks() {
  static const char* const value = std::getenv(kRanksVariable);
  static const std::string& uuids = *new std::string(value != nullptr ? value : "");
  return uuids;
}

cu::Access access_for(cu::Device gpu) { return {.location = {.id = gpu}, .flags = cu::kReadWrite}; }

}  // namespace

bool has_ranks() { return !gpus_of_ranks().empty(); }

SlabHeap& SlabHeap::of_this_process() {
  static SlabHeap& heap = *new SlabHeap;
  return heap;
}

// A rank may have numbered the GPUs in its own way. All are looked up at once, as their UUIDs may change in a move.
std::optional<uint32_t> SlabHeap::index_in_worker(cu::Device gpu) {
  if (!has_ranks()) return gpu == 0 ? std::optional(0) : std::nullopt;
  const std::vector<std::string_view> uuids = split(gpus_of_ranks(), ',');
  int count = 0;
  if (indexes_.empty()) cu::device_count.attempt(&count);
  for (cu::Device each = 0; each < count; ++each) {
    cu::Uuid uuid{};
    cu::device_uuid.attempt(&uuid, each);
    const auto found = std::ranges::find(uuids, cu::format_uuid(uuid));
    indexes_.push_back(found != uuids.end() ? std::optional<uint32_t>(found - uuids.begin()) : std::nullopt);
  }
  return gpu >= 0 && gpu < std::ssize(indexes_) ? indexes_[gpu] : std::nullopt;
}

// Retaining a primary context would create it, so that waits until the program has one.
const PrimaryContext* SlabHeap::active_context(cu::Device gpu) {
  if (!contexts_.contains(gpu)) {
    const cu::AllocationProperties properties{.location = {.id = gpu}};
    unsigned flags = 0;
    int active = 0;
    size_t granule = 0;
    const bool usable = cu::primary_context_state.attempt(gpu, &flags, &active) == cu::kSuccess && active != 0 &&
                        cu::granularity.attempt(&granule, &properties, cu::kMinimumGranularity) == cu::kSuccess &&
                        granule == kGranuleBytes;
    if (!usable) return nullptr;
    contexts_.try_emplace(gpu, gpu);
    start_slab_thread();
  }
  return &contexts_.at(gpu);
}

// Nothing unless the thread is in the primary context of one of the worker's GPUs.
std::optional<cu::Device> SlabHeap::current_gpu() {
  cu::Context current = nullptr;
  cu::Device gpu = 0;
  if (cu::current_context.attempt(&current) != cu::kSuccess || current == nullptr) return std::nullopt;
  if (has_ranks() && (cu::context_device.attempt(&gpu) != cu::kSuccess || !index_in_worker(gpu))) return std::nullopt;
  const PrimaryContext* primary = active_context(gpu);
  return primary != nullptr && primary->get() == current ? std::optional(gpu) : std::nullopt;
}

void SlabHeap::map_again(cu::Address address, const Mapping& mapping) const {
  cu::map(address, mapping.bytes, mapping.offset, memories_.at(mapping.memory).handle, 0);
  if (!mapping.access.empty()) cu::set_access(address, mapping.bytes, mapping.access.data(), mapping.access.size());
}

// After an Error the memory has been released.
cu::Address SlabHeap::map_anywhere(Memory memory, cu::Device home) {
  Mapping mapping{.bytes = memory.bytes, .access = {access_for(home)}, .home = home};
  for (const auto& [peer, owner] : peers_) {
    if (owner == home) mapping.access.push_back(access_for(peer));
  }
  const cu::Allocation handle = memory.handle;
  cu::Address start = 0;
  try {
    cu::reserve_addresses(&start, mapping.bytes, 0, 0, 0);
    // Memory that was freed may live on under the same address, if the program has a handle of it.
    mapping.memory = memories_.contains(start) ? ++last_key_ : start;
    memory.mappings = 1;
    memories_[mapping.memory] = std::move(memory);
    map_again(start, mapping);
  } catch (const Error&) {
    if (start != 0) cu::unmap.attempt(start, mapping.bytes);
    if (start != 0) cu::free_addresses.attempt(start, mapping.bytes);
    cu::release_allocation.attempt(handle);
    memories_.erase(mapping.memory);
    throw;
  }
  mappings_[start] = std::move(mapping);
  return start;
}

std::optional<cu::Result> SlabHeap::allocate(cu::Address* address, uint64_t bytes) {
  const bool small = bytes < (has_ranks() ? kGranuleBytes : kLeastSlabBytes);
  if ((small && !has_ranks()) || bytes > UINT64_MAX - kGranuleBytes || address == nullptr) return std::nullopt;
  const GatePass pass;
  const std::scoped_lock lock(mutex_);
  try {
    const std::optional<cu::Device> gpu = current_gpu();  // so that even a rank without slabs is watched
    if (!gpu || small) return std::nullopt;
    Memory memory{.bytes = round_up(bytes, kGranuleBytes), .gpu = *gpu, .from_heap = true};
    const cu::AllocationProperties properties{.location = {.id = *gpu}};
    const cu::Result result = cu::allocate.attempt(&memory.handle, memory.bytes, &properties, 0);
    if (result == cu::kOutOfMemory) return result;
    cu::check(result, cu::allocate.symbol);
    *address = map_anywhere(std::move(memory), *gpu);
    return cu::kSuccess;
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::optional<uint64_t> SlabHeap::release_if_unused(uint64_t key) {
  const Memory& memory = memories_.at(key);
  if (memory.references + memory.mappings > 0) return std::nullopt;
  cu::release_allocation.attempt(memory.handle);
  const bool own_slab = memory.is_slab() && !memory.borrowed;
  memories_.erase(key);
  return own_slab ? std::optional(key) : std::nullopt;
}

std::optional<uint64_t> SlabHeap::forget(Mappings::iterator mapping) {
  const uint64_t key = mappings_.extract(mapping).mapped().memory;
  --memories_.at(key).mappings;
  return release_if_unused(key);
}

bool SlabHeap::free(cu::Address address) {
  std::optional<uint64_t> freed;
  {
    const GatePass pass;
    std::unique_lock lock(mutex_);
    auto found = mappings_.find(address);
    if (found == mappings_.end() || found->second.home < 0) return false;
    const CurrentContext current(contexts_.at(found->second.home));
    // The driver's own call waits too. A kernel may be waiting for another rank, and that rank for this heap.
    lock.unlock();
    cu::synchronize.attempt();
    lock.lock();
    found = mappings_.find(address);
    if (found == mappings_.end()) return false;
    cu::unmap.attempt(address, found->second.bytes);
    cu::free_addresses.attempt(address, found->second.bytes);
    freed = forget(found);
  }
  report_freed_slab(freed);
  return true;
}

void SlabHeap::free_all(cu::Device device) {
  std::unique_lock lock(mutex_);
  const Mappings all = mappings_;
  lock.unlock();
  for (const auto& [address, mapping] : all) {
    if (mapping.home == device) free(address);
  }
}

SlabHeap::Mappings::iterator SlabHeap::mapping_at(cu::Address address) {
  const auto next = mappings_.upper_bound(address);
  const bool inside = next != mappings_.begin() && address - std::prev(next)->first < std::prev(next)->second.bytes;
  return inside ? std::prev(next) : mappings_.end();
}

bool SlabHeap::contains(cu::Address address) {
  const std::scoped_lock lock(mutex_);
  const auto found = mapping_at(address);
  return found != mappings_.end() && found->second.home >= 0;
}

void SlabHeap::share(bool keep_mapped, const std::function<void(Slab)>& give) {
  if (!keep_mapped) close_gate();
  const std::scoped_lock lock(mutex_);
  const bool has_slabs = std::ranges::any_of(memories_, [](const auto& entry) { return entry.second.is_slab(); });
  detached_ = !keep_mapped && has_slabs;
  if (!keep_mapped && !detached_) open_gate();  // nothing will be attached
  if (!has_slabs) return;
  for (cu::Device gpu = 0; gpu < std::ssize(indexes_); ++gpu) active_context(gpu);
  if (contexts_.empty()) fail("it shares GPU memory, but has no primary context");
  for (const auto& [gpu, context] : contexts_) {
    const CurrentContext current(context);
    if (detached_) cu::synchronize();
  }
  const CurrentContext current(contexts_.begin()->second);
  for (const auto& [address, mapping] : mappings_) {
    if (detached_ && memories_.at(mapping.memory).is_slab()) cu::unmap(address, mapping.bytes);
  }
  for (auto& [key, memory] : memories_) {
    if (!memory.is_slab()) continue;
    Slab slab{::getpid(), key, memory.bytes, {}, index_in_worker(memory.gpu).value_or(0), memory.borrowed};
    int fd = -1;
    if (!memory.fd && !memory.imported) cu::export_allocation(&fd, memory.handle, cu::kPosixDescriptor, 0);
    slab.fd = memory.fd ? duplicate(memory.fd.get()) : UniqueFd(fd);
    give(std::move(slab));
    if (keep_mapped) continue;
    cu::release_allocation(std::exchange(memory.handle, 0));
    memory.fd.reset();
  }
}

void SlabHeap::attach(const Slab& slab) {
  const std::scoped_lock lock(mutex_);
  const auto found = memories_.find(slab.address);
  const auto fits = [&](const Memory& memory) {
    return slab.borrowed || (memory.bytes == slab.bytes && index_in_worker(memory.gpu) == slab.device);
  };
  if (found == memories_.end() || found->second.handle != 0 || !fits(found->second))
    fail("it has no detached slab of {} bytes at {:#x}", slab.bytes, slab.address);
  Memory& memory = found->second;
  const CurrentContext current(contexts_.begin()->second);
  cu::import_allocation(&memory.handle, reinterpret_cast<void*>(intptr_t{slab.fd.get()}), cu::kPosixDescriptor);
  memory.imported = was_attached_ = true;
  if (has_ranks()) memory.fd = keep_descriptor(slab.fd.get());
  for (const auto& [address, mapping] : mappings_) {
    if (mapping.memory == slab.address) map_again(address, mapping);
  }
}

void SlabHeap::finish_attaching() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, memory] : memories_) {
    if (memory.handle == 0) fail("it was given no memory for its slab at {:#x}", key);
  }
  if (std::exchange(detached_, false)) open_gate();
}

}  // namespace stoker
