// What the SlabHeap does for ranks: it lends and borrows slabs, and knows what would keep them from being restored.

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
