#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <mutex>

#include "base/fd.h"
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
};

std::mutex mutex;
std::map<cu::Allocation, Handle> handles;
std::map<cu::Address, Reservation> reservations;
std::map<cu::Address, Mapping> plain_memory;
cu::Allocation last_handle = 0;

// Runs `body`, which says whether the arguments were valid.
template <typename Body>
cu::Result checked(const char* call, Body body) {
  if (const cu::Result fault = enter(call)) return fault;
  const std::scoped_lock lock(mutex);
  return body() ? cu::kSuccess : cu::kInvalidValue;
}

cu::Allocation add(Handle handle) {
  this_process()->imports += handle.imported;
  handles[++last_handle] = std::move(handle);
  return last_handle;
}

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

// As with the real driver, only the process that created an allocation can export it.
FAKE_API cu::Result cuMemExportToShareableHandle(int* fd, cu::Allocation handle, int /*type*/, uint64_t /*flags*/) {
  return checked(__func__, [&] {
    return handles.contains(handle) && !handles[handle].imported && (*fd = ::dup(handles[handle].memfd.get())) >= 0;
  });
}

FAKE_API cu::Result cuMemImportFromShareableHandle(cu::Allocation* handle, intptr_t fd, int /*type*/) {
  return checked(__func__, [&] {
    *handle = add({duplicate(static_cast<int>(fd)), true});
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
    this_process()->imports -= range.imported;
    return true;
  });
}

FAKE_API cu::Result cuMemSetAccess(cu::Address address, size_t bytes, const cu::Access* access, size_t /*count*/) {
  const int protection = access->flags == cu::kReadWrite ? PROT_READ | PROT_WRITE : PROT_READ;
  return checked(__func__, [&] {
    if (!is_mapped(address, bytes)) return false;
    if (reservations[address].gpu != this_process()->gpus.at(access->location.id) && !has_peer_access()) return false;
    return ::mprotect(reinterpret_cast<void*>(address), bytes, protection) == 0;
  });
}

FAKE_API cu::Result cuMemAlloc_v2(cu::Address* address, size_t bytes) {
  if (bytes == 0) return enter_with_context(__func__);
  if (bytes > free_bytes(this_process()->gpus[0])) return cu::kOutOfMemory;
  const std::scoped_lock lock(mutex);
  Mapping memory = Mapping::anonymous(bytes);
  this_process()->private_bytes += memory.size();
  *address = reinterpret_cast<cu::Address>(memory.data());
  plain_memory[*address] = std::move(memory);
  return enter_with_context(__func__);
}

FAKE_API cu::Result cuMemFree_v2(cu::Address address) {
  const std::scoped_lock lock(mutex);
  if (const auto freed = plain_memory.extract(address)) this_process()->private_bytes -= freed.mapped().size();
  return enter_with_context(__func__);
}

FAKE_API cu::Result cuIpcGetMemHandle(void* /*handle*/, cu::Address /*address*/) {
  return enter_with_context(__func__);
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
