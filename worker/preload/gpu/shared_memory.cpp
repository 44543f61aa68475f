// What the SlabHeap does for ranks. It follows the program's own use of virtual memory, and makes a slab of each
// allocation that is exported or imported, as NCCL's buffers are.

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/select.h>
#include <unistd.h>

#include <algorithm>

#include "base/file.h"
#include "base/hash.h"
#include "ipc/slab_call.h"
#include "worker/preload/gpu/gate.h"
#include "worker/preload/gpu/slab_heap.h"

namespace stoker {

UniqueFd keep_descriptor(int fd) {
  constexpr rlim_t kEnough = 65'536;
  if (rlimit limit{}; ::getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur < std::min(kEnough, limit.rlim_max)) {
    limit.rlim_cur = std::min(kEnough, limit.rlim_max);
    ::setrlimit(RLIMIT_NOFILE, &limit);
  }
  UniqueFd high(::fcntl(fd, F_DUPFD_CLOEXEC, FD_SETSIZE));
  return high ? std::move(high) : duplicate(fd);
}

// The program gets the driver's own handle, unless it still has that number for a slab that was attached anew.
cu::Allocation SlabHeap::add_reference(uint64_t key) {
  Memory& memory = memories_.at(key);
  if (memory.references++ > 0) return memory.name;
  memory.name = memory.handle;
  while (!names_.emplace(memory.name, key).second) ++memory.name;
  return memory.name;
}

cu::Allocation SlabHeap::add_for_program(Memory memory) {
  index_in_worker(memory.gpu);
  start_slab_thread();
  memories_[++last_key_] = std::move(memory);
  return add_reference(last_key_);
}

SlabHeap::Memory* SlabHeap::named(cu::Allocation handle) {
  const auto found = names_.find(handle);
  return found != names_.end() ? &memories_.at(found->second) : nullptr;
}

cu::Allocation SlabHeap::drivers_handle(cu::Allocation handle) {
  const std::scoped_lock lock(mutex_);
  const Memory* memory = named(handle);
  return memory != nullptr ? memory->handle : handle;
}

// It is exported only once, so that the supervisor can tell which descriptors stand for the same memory.
int SlabHeap::descriptor_of(Memory& memory) {
  if (!memory.fd) {
    int fd = -1;
    cu::export_allocation(&fd, memory.handle, cu::kPosixDescriptor, 0);
    memory.fd = keep_descriptor(UniqueFd(fd).get());
  }
  memory.lent = true;
  return memory.fd.get();
}

cu::Result SlabHeap::create(cu::Allocation* handle, size_t bytes, const cu::AllocationProperties* properties,
                            uint64_t flags) {
  const GatePass pass;
  if (const cu::Result result = cu::allocate.attempt(handle, bytes, properties, flags)) return result;
  const std::scoped_lock lock(mutex_);
  const cu::Location& location = properties->location;
  *handle =
      add_for_program({.bytes = bytes, .gpu = location.type == cu::kOnDevice ? location.id : -1, .handle = *handle});
  return cu::kSuccess;
}

cu::Result SlabHeap::import_handle(cu::Allocation* handle, void* shared, int type) {
  const GatePass pass;
  if (const cu::Result result = cu::import_allocation.attempt(handle, shared, type)) return result;
  Memory memory{.handle = *handle, .imported = true, .borrowed = true};
  memory.obstacle = "has imported GPU memory without a descriptor that Stoker could keep";
  try {
    if (type == cu::kPosixDescriptor) memory.fd = keep_descriptor(static_cast<int>(reinterpret_cast<intptr_t>(shared)));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the obstacle stays
  }
  if (memory.fd) memory.obstacle = nullptr;
  const std::scoped_lock lock(mutex_);
  *handle = add_for_program(std::move(memory));
  return cu::kSuccess;
}

cu::Result SlabHeap::export_handle(void* shared, cu::Allocation handle, int type, uint64_t flags) {
  const GatePass pass;
  const std::scoped_lock lock(mutex_);
  Memory* memory = named(handle);
  if (memory != nullptr && shared != nullptr && type == cu::kPosixDescriptor && index_in_worker(memory->gpu)) {
    try {
      *static_cast<int*>(shared) = duplicate(descriptor_of(*memory)).release();
      return cu::kSuccess;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the driver gives its reason below
    }
  }
  const cu::Result result = cu::export_allocation.attempt(shared, memory ? memory->handle : handle, type, flags);
  if (result == cu::kSuccess && memory != nullptr)
    memory->obstacle = "shares memory that is not on the worker's GPUs, or shares it by a fabric handle";
  return result;
}

cu::Result SlabHeap::retain(cu::Allocation* handle, void* pointer) {
  const GatePass pass;
  const std::scoped_lock lock(mutex_);
  const auto found = mapping_at(reinterpret_cast<cu::Address>(pointer));
  if (found == mappings_.end() || handle == nullptr) return cu::retain_allocation_at.attempt(handle, pointer);
  *handle = add_reference(found->second.memory);
  return cu::kSuccess;
}

cu::Result SlabHeap::release(cu::Allocation handle) {
  std::optional<uint64_t> freed;
  {
    const GatePass pass;
    const std::scoped_lock lock(mutex_);
    Memory* memory = named(handle);
    if (memory == nullptr) return cu::release_allocation.attempt(handle);
    if (--memory->references == 0) freed = release_if_unused(names_.extract(handle).mapped());
  }
  report_freed_slab(freed);
  return cu::kSuccess;
}

cu::Result SlabHeap::map(cu::Address address, size_t bytes, size_t offset, cu::Allocation handle, uint64_t flags) {
  const GatePass pass;
  const std::scoped_lock lock(mutex_);
  Memory* memory = named(handle);
  const cu::Result result = cu::map.attempt(address, bytes, offset, memory ? memory->handle : handle, flags);
  if (result != cu::kSuccess || memory == nullptr) return result;
  ++memory->mappings;
  mappings_[address] = {names_.at(handle), bytes, offset};
  return cu::kSuccess;
}

// This call and the next may span several mappings.
cu::Result SlabHeap::unmap(cu::Address address, size_t bytes) {
  std::vector<std::optional<uint64_t>> freed;
  {
    const GatePass pass;
    const std::scoped_lock lock(mutex_);
    if (const cu::Result result = cu::unmap.attempt(address, bytes)) return result;
    for (auto each = mappings_.lower_bound(address); each != mappings_.end() && each->first < address + bytes;)
      freed.push_back(forget(each++));
  }
  std::ranges::for_each(freed, report_freed_slab);
  return cu::kSuccess;
}

cu::Result SlabHeap::set_access(cu::Address address, size_t bytes, const cu::Access* access, size_t count) {
  const GatePass pass;
  const std::scoped_lock lock(mutex_);
  if (const cu::Result result = cu::set_access.attempt(address, bytes, access, count)) return result;
  for (auto each = mappings_.lower_bound(address); each != mappings_.end() && each->first < address + bytes; ++each) {
    for (const cu::Access& given : std::span(access, count)) {
      std::erase_if(each->second.access, [&given](const cu::Access& old) {
        return old.location.type == given.location.type && old.location.id == given.location.id;
      });
      if (given.flags != 0) each->second.access.push_back(given);
    }
  }
  return cu::kSuccess;
}

void SlabHeap::allow_peer(cu::Context owner) {
  const GatePass pass;
  const std::scoped_lock lock(mutex_);
  cu::Access access{.flags = cu::kReadWrite};
  cu::Device home = 0;
  cu::context_device(&access.location.id);
  cu::push_context(owner);
  cu::context_device.attempt(&home);
  cu::pop_context(&owner);
  if (home == access.location.id || !peers_.emplace(access.location.id, home).second) return;
  for (auto& [address, mapping] : mappings_) {
    if (mapping.home != home) continue;
    cu::set_access(address, mapping.bytes, &access, 1);
    mapping.access.push_back(access);
  }
}

std::optional<uint64_t> SlabHeap::ticket_for(cu::Address address) {
  const std::scoped_lock lock(mutex_);
  const auto found = mapping_at(address);
  if (found == mappings_.end() || !memories_.at(found->second.memory).from_heap) return std::nullopt;
  uint64_t& ticket = memories_.at(found->second.memory).ticket;
  while (ticket == 0) ticket = random_u64();
  return ticket;
}

Slab SlabHeap::lend(uint64_t ticket) {
  const GatePass pass;
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(memories_, ticket, [](const auto& entry) { return entry.second.ticket; });
  if (ticket == 0 || found == memories_.end()) fail("the memory has been freed");
  const CurrentContext current(contexts_.at(found->second.gpu));
  return {.bytes = found->second.bytes, .fd = duplicate(descriptor_of(found->second))};
}

cu::Address SlabHeap::map_borrowed(Slab slab) {
  const GatePass pass;
  const std::scoped_lock lock(mutex_);
  cu::Device gpu = 0;
  cu::context_device(&gpu);
  index_in_worker(gpu);
  if (active_context(gpu) == nullptr) fail("this process has no primary context on GPU {}", gpu);
  Memory memory{.bytes = slab.bytes, .imported = true, .borrowed = true, .fd = keep_descriptor(slab.fd.get())};
  cu::import_allocation(&memory.handle, reinterpret_cast<void*>(intptr_t{slab.fd.get()}), cu::kPosixDescriptor);
  return map_anywhere(std::move(memory), gpu);
}

bool SlabHeap::shares_memory() {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(memories_, [](const auto& entry) { return entry.second.lent || entry.second.borrowed; });
}

// After a restore such a descriptor would stand for memory that nobody else uses any more.
bool SlabHeap::program_holds_a_descriptor() const {
  const auto before = [](int first, int second) { return compare_open_files(first, second) < 0; };
  std::set<int, decltype(before)> ours;
  std::set<int> numbers;
  for (const auto& [key, memory] : memories_) {
    numbers.insert(memory.fd.get());
    if (memory.fd && (memory.lent || memory.borrowed)) ours.insert(memory.fd.get());
  }
  if (ours.empty()) return false;
  std::error_code unreadable;
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc/self/fd", unreadable)) {
    const int fd = std::stoi(entry.path().filename());
    try {
      if (!numbers.contains(fd) && ours.contains(fd)) return true;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it has just been closed
    }
  }
  return false;
}

std::string SlabHeap::obstacle() {
  const std::scoped_lock lock(mutex_);
  if (!obstacles_.empty()) return std::string(*obstacles_.begin());
  for (const auto& [key, memory] : memories_) {
    if (memory.obstacle != nullptr) return memory.obstacle;
  }
  try {
    return program_holds_a_descriptor() ? "keeps a descriptor of shared GPU memory open" : "";
  } catch (const Error& error) {
    return error.what();
  }
}

void SlabHeap::add_obstacle(const char* obstacle) {
  const std::scoped_lock lock(mutex_);
  start_slab_thread();
  obstacles_.insert(obstacle);
}

void SlabHeap::remove_obstacle(const char* obstacle) {
  const std::scoped_lock lock(mutex_);
  obstacles_.extract(obstacle);
}

}  // namespace stoker
