#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <span>

#include "base/fd.h"
#include "base/format.h"
#include "base/mapping.h"
#include "base/units.h"
#include "tests/support/fake_cuda/fake_cuda.h"

namespace stoker::fake {
namespace {

constexpr size_t kGranularity = 2 * kMiB;

struct Handle {
  UniqueFd memfd;
  bool imported = false;
};

// A mapping is allowed only at the start of a reservation.
struct Reservation {
  Mapping addresses;
  size_t mapped_bytes = 0;
  GpuId gpu = 0;
  bool imported = false;
  std::map<cu::Device, int> access;
};

std::mutex mutex;
std::map<cu::Allocation, Handle> handles;
std::map<cu::Address, Reservation> reservations;
std::map<cu::Address, std::pair<Mapping, cu::Device>> plain_memory;
std::map<cu::Address, Mapping> opened_handles;

// Runs `body`, which says whether the arguments were valid.
template <typename Body>
cu::Result checked(const char* call, Body body) {
  if (const cu::Result fault = enter(call)) return fault;
  const std::scoped_lock lock(mutex);
  return body() ? cu::kSuccess : cu::kInvalidValue;
}

// As with the real driver, the number of a handle that was released is used again.
cu::Allocation add(Handle handle) {
  this_process()->imports += handle.imported;
  cu::Allocation number = 1;
  while (handles.contains(number)) ++number;
  handles[number] = std::move(handle);
  return number;
}

UniqueFd reopen(int fd) { return UniqueFd(::open(formatted("/proc/self/fd/{}", fd).c_str(), O_RDWR | O_CLOEXEC)); }

bool is_mapped(cu::Address address, size_t bytes) {
  return reservations.contains(address) && bytes > 0 && reservations[address].mapped_bytes == bytes;
}

}  // namespace

FAKE_API cu::Result cuMemGetAllocationGranularity(size_t* bytes, const cu::AllocationProperties* /*of*/, int /*kind*/) {
  *bytes = kGranularity;
  return enter(__func__);
}

FAKE_API cu::Result cuMemAddressReserve(cu::Address* address, size_t bytes, size_t /*alignment*/, cu::Address /*hint*/,
                                        uint64_t /*flags*/) {
  return checked(__func__, [&] {
    if (bytes == 0 || bytes % kGranularity != 0) return false;
    Mapping addresses = Mapping::reserved(bytes);
    *address = reinterpret_cast<cu::Address>(addresses.data());
    reservations[*address].addresses = std::move(addresses);
    return true;
  });
}

FAKE_API cu::Result cuMemAddressFree(cu::Address address, size_t bytes) {
  return checked(__func__, [&] {
    return reservations.contains(address) && reservations[address].addresses.size() == bytes &&
           reservations[address].mapped_bytes == 0 && reservations.erase(address) == 1;
  });
}

FAKE_API cu::Result cuMemCreate(cu::Allocation* handle, size_t bytes, const cu::AllocationProperties* properties,
                                uint64_t /*flags*/) {
  const GpuId gpu = this_process()->gpus.at(properties->location.id);
  if (bytes > free_bytes(gpu)) return cu::kOutOfMemory;
  return checked(__func__, [&] {
    if (bytes == 0 || bytes % kGranularity != 0 || properties->handle_types != cu::kPosixDescriptor) return false;
    *handle = add({make_memfd(memory_name(gpu, bytes).c_str(), bytes)});
    return true;
  });
}

FAKE_API cu::Result cuMemRetainAllocationHandle(cu::Allocation* handle, void* pointer) {
  return checked(__func__, [&] {
    const auto found = reservations.find(reinterpret_cast<cu::Address>(pointer));
    if (found == reservations.end() || found->second.mapped_bytes == 0) return false;
    *handle = add({});
    return true;
  });
}

FAKE_API cu::Result cuMemRelease(cu::Allocation handle) {
  return checked(__func__, [&] {
    const auto released = handles.extract(handle);
    if (released) this_process()->imports -= released.mapped().imported;
    return !released.empty();
  });
}

// As with the real driver, only the process that created an allocation can export it, and each export is a file of its
// own.
FAKE_API cu::Result cuMemExportToShareableHandle(int* fd, cu::Allocation handle, int /*type*/, uint64_t /*flags*/) {
  return checked(__func__, [&] {
    if (!handles.contains(handle) || handles[handle].imported) return false;
    return (*fd = reopen(handles[handle].memfd.get()).release()) >= 0;
  });
}

FAKE_API cu::Result cuMemImportFromShareableHandle(cu::Allocation* handle, intptr_t fd, int /*type*/) {
  return checked(__func__, [&] {
    UniqueFd memfd = reopen(static_cast<int>(fd));
    if (!memfd) return false;
    *handle = add({std::move(memfd), true});
    return true;
  });
}

FAKE_API cu::Result cuMemMap(cu::Address address, size_t bytes, size_t offset, cu::Allocation handle,
                             uint64_t /*flags*/) {
  return checked(__func__, [&] {
    if (!reservations.contains(address) || !handles.contains(handle) || offset != 0) return false;
    Reservation& range = reservations[address];
    const int memfd = handles[handle].memfd.get();
    if (range.mapped_bytes != 0 || bytes > range.addresses.size() || bytes != size_of(memfd)) return false;
    range.addresses.map_over(memfd, bytes, true);
    range.mapped_bytes = bytes;
    range.gpu = gpu_of_memory(memfd);
    range.imported = handles[handle].imported;
    this_process()->imports += range.imported;
    return ::mprotect(range.addresses.data(), bytes, PROT_NONE) == 0;
  });
}

FAKE_API cu::Result cuMemUnmap(cu::Address address, size_t bytes) {
  return checked(__func__, [&] {
    if (!is_mapped(address, bytes)) return false;
    Reservation& range = reservations[address];
    range.addresses.unmap_keeping_addresses();
    range.mapped_bytes = 0;
    range.access.clear();
    this_process()->imports -= range.imported;
    return true;
  });
}

FAKE_API cu::Result cuMemSetAccess(cu::Address address, size_t bytes, const cu::Access* access, size_t count) {
  const int protection = access->flags == cu::kReadWrite ? PROT_READ | PROT_WRITE : PROT_READ;
  return checked(__func__, [&] {
    if (!is_mapped(address, bytes)) return false;
    for (const cu::Access& each : std::span(access, count)) {
      if (reservations[address].gpu != this_process()->gpus.at(each.location.id) && !has_peer_access()) return false;
      reservations[address].access[each.location.id] = each.flags;
    }
    return ::mprotect(reinterpret_cast<void*>(address), bytes, protection) == 0;
  });
}

FAKE_API cu::Result cuMemGetAccess(uint64_t* flags, const cu::Location* location, cu::Address address) {
  return checked(__func__, [&] {
    if (reservations.contains(address)) *flags = reservations[address].access[location->id];
    return reservations.contains(address);
  });
}

// It knows one attribute, the device that has the memory, and only of a mapping's first byte.
FAKE_API cu::Result cuPointerGetAttribute(int* device, int /*attribute*/, cu::Address address) {
  return checked(__func__, [&] {
    const auto& gpus = this_process()->gpus;
    if (plain_memory.contains(address)) *device = plain_memory[address].second;
    if (!reservations.contains(address)) return plain_memory.contains(address);
    *device = static_cast<int>(std::ranges::find(gpus, reservations[address].gpu) - gpus.begin());
    return true;
  });
}

FAKE_API cu::Result cuMemAlloc_v2(cu::Address* address, size_t bytes) {
  const cu::Device device = std::max(current_device(), 0);
  if (bytes == 0) return enter_with_context(__func__);
  if (bytes > free_bytes(this_process()->gpus.at(device))) return cu::kOutOfMemory;
  const std::scoped_lock lock(mutex);
  Mapping memory = Mapping::anonymous(bytes);
  this_process()->private_bytes.at(device) += memory.size();
  *address = reinterpret_cast<cu::Address>(memory.data());
  plain_memory[*address] = {std::move(memory), device};
  return enter_with_context(__func__);
}

FAKE_API cu::Result cuMemFree_v2(cu::Address address) {
  const std::scoped_lock lock(mutex);
  if (const auto freed = plain_memory.extract(address))
    this_process()->private_bytes.at(freed.mapped().second) -= freed.mapped().first.size();
  return enter_with_context(__func__);
}

FAKE_API cu::Result cuIpcGetMemHandle(void* /*handle*/, cu::Address /*address*/) {
  return enter_with_context(__func__);
}

// What these give shares no bytes. But while a process has it, no restore of that process succeeds.
FAKE_API cu::Result cuIpcOpenMemHandle_v2(cu::Address* address, std::array<char, 64> /*handle*/, unsigned /*flags*/) {
  return checked(__func__, [&] {
    Mapping memory = Mapping::anonymous(kGranularity);
    *address = reinterpret_cast<cu::Address>(memory.data());
    opened_handles[*address] = std::move(memory);
    return ++this_process()->imports > 0;
  });
}

FAKE_API cu::Result cuIpcCloseMemHandle(cu::Address address) {
  return checked(__func__, [&] { return opened_handles.erase(address) == 1 && --this_process()->imports >= 0; });
}

FAKE_API cu::Result cuMulticastCreate(cu::Allocation* handle, const void* /*properties*/) {
  return checked(__func__, [&] { return (*handle = add({.imported = true})) != 0; });
}

FAKE_API cu::Result cuMemHostRegister_v2(void* /*memory*/, size_t /*bytes*/, unsigned /*flags*/) {
  return enter_with_context(__func__);
}

FAKE_API cu::Result cuMemHostUnregister(void* /*memory*/) { return enter_with_context(__func__); }

FAKE_API cu::Result cuMemcpy(void* to, const void* from, size_t bytes) {
  const cu::Result result = enter_with_context(__func__);
  if (result == cu::kSuccess) std::memcpy(to, from, bytes);
  return result;
}

}  // namespace stoker::fake
