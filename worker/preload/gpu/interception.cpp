// Puts the slab heap between a program and the NVIDIA driver. A program finds the driver's functions in one of three
// ways: by linking to them, through dlsym, or through cuGetProcAddress, as every CUDA runtime does.

#include <dlfcn.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <string_view>
#include <thread>

#include "worker/preload/gpu/gate.h"
#include "worker/preload/gpu/legacy_ipc.h"
#include "worker/preload/gpu/slab_heap.h"

#define STOKER_EXPORT extern "C" __attribute__((visibility("default")))

namespace stoker {
namespace {

using Dlsym = void* (*)(void* library, const char* name);

constexpr const char* kForeignHandle = "has opened a CUDA IPC handle from outside the instance, or of less than 2 MiB";

Dlsym real_dlsym() {
  static std::atomic<Dlsym> found;
  if (found == nullptr) found = reinterpret_cast<Dlsym>(::dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34"));
  return found;
}

void* find_in_driver(const char* name) {
  static void* const driver = ::dlopen("libcuda.so.1", RTLD_NOW);
  return driver != nullptr ? real_dlsym()(driver, name) : nullptr;
}

template <typename... Args>
cu::Result call(void* function, Args... args) {
  return function != nullptr ? reinterpret_cast<cu::Result (*)(Args...)>(function)(args...) : cu::kNotFound;
}

template <typename... Args>
cu::Result call_driver(const char* name, Args... args) {
  return call(find_in_driver(name), args...);
}

// The driver offers these only for memory of its own. See kUnfitLine.
cu::Result give_up_slabs(std::string_view what) {
  constexpr std::chrono::seconds kTimeToBeEnded{5};
  std::array<char, 16> name{};
  ::prctl(PR_GET_NAME, name.data());
  ::prctl(PR_SET_NAME, kUnfitThread);
  const std::string line = formatted("\n{}{}\n", kUnfitLine, what);
  std::ignore = ::write(STDERR_FILENO, line.data(), line.size());
  std::this_thread::sleep_for(kTimeToBeEnded);
  ::prctl(PR_SET_NAME, name.data());
  return kNotSupported;
}

cu::Result substitute(cu::Result result, std::string_view name, int version, void** function);

}  // namespace

STOKER_EXPORT cu::Result cuMemAlloc_v2(cu::Address* address, size_t bytes) {
  const std::optional<cu::Result> result = SlabHeap::of_this_process().allocate(address, bytes);
  return result ? *result : call_driver(__func__, address, bytes);
}

STOKER_EXPORT cu::Result cuMemFree_v2(cu::Address address) {
  return SlabHeap::of_this_process().free(address) ? cu::kSuccess : call_driver(__func__, address);
}

STOKER_EXPORT cu::Result cuDevicePrimaryCtxReset_v2(cu::Device device) {
  SlabHeap::of_this_process().free_all(device);
  return call_driver(__func__, device);
}

STOKER_EXPORT cu::Result cuIpcGetMemHandle(IpcHandle* handle, cu::Address address) {
  if (!has_ranks() && SlabHeap::of_this_process().contains(address)) return give_up_slabs("cudaIpcGetMemHandle");
  const std::optional<cu::Result> result = make_ipc_handle(handle, address);
  return result ? *result : call_driver(__func__, handle, address);
}

STOKER_EXPORT cu::Result cuIpcOpenMemHandle_v2(cu::Address* address, IpcHandle handle, unsigned flags) {
  if (const std::optional<cu::Result> result = open_ipc_handle(address, handle)) return *result;
  const cu::Result result = call_driver(__func__, address, handle, flags);
  if (result == cu::kSuccess) SlabHeap::of_this_process().add_obstacle(kForeignHandle);
  return result;
}

STOKER_EXPORT cu::Result cuIpcCloseMemHandle(cu::Address address) {
  if (const std::optional<cu::Result> result = close_ipc_handle(address)) return *result;
  const cu::Result result = call_driver(__func__, address);
  if (result == cu::kSuccess) SlabHeap::of_this_process().remove_obstacle(kForeignHandle);
  return result;
}

STOKER_EXPORT cu::Result cuCtxEnablePeerAccess(cu::Context peer, unsigned flags) {
  try {
    if (!has_ranks()) fail("it has one GPU");
    const cu::Result result = call_driver(__func__, peer, flags);
    if (result == cu::kSuccess) SlabHeap::of_this_process().allow_peer(peer);
    return result;
  } catch (const Error&) {
    return give_up_slabs("cudaDeviceEnablePeerAccess");
  }
}

STOKER_EXPORT cu::Result cuMemCreate(cu::Allocation* handle, size_t bytes, const cu::AllocationProperties* properties,
                                     uint64_t flags) {
  return SlabHeap::of_this_process().create(handle, bytes, properties, flags);
}

STOKER_EXPORT cu::Result cuMemImportFromShareableHandle(cu::Allocation* handle, void* shared, int type) {
  return SlabHeap::of_this_process().import_handle(handle, shared, type);
}

STOKER_EXPORT cu::Result cuMemExportToShareableHandle(void* shared, cu::Allocation handle, int type, uint64_t flags) {
  if (!has_ranks() && !SlabHeap::of_this_process().disown(handle)) return give_up_slabs(__func__);
  return SlabHeap::of_this_process().export_handle(shared, handle, type, flags);
}

STOKER_EXPORT cu::Result cuMemRetainAllocationHandle(cu::Allocation* handle, void* pointer) {
  return SlabHeap::of_this_process().retain(handle, pointer);
}

STOKER_EXPORT cu::Result cuMemRelease(cu::Allocation handle) { return SlabHeap::of_this_process().release(handle); }

STOKER_EXPORT cu::Result cuMemMap(cu::Address address, size_t bytes, size_t offset, cu::Allocation handle,
                                  uint64_t flags) {
  return SlabHeap::of_this_process().map(address, bytes, offset, handle, flags);
}

STOKER_EXPORT cu::Result cuMemUnmap(cu::Address address, size_t bytes) {
  return SlabHeap::of_this_process().unmap(address, bytes);
}

STOKER_EXPORT cu::Result cuMemSetAccess(cu::Address address, size_t bytes, const cu::Access* access, size_t count) {
  return SlabHeap::of_this_process().set_access(address, bytes, access, count);
}

STOKER_EXPORT cu::Result cuMemGetAllocationPropertiesFromHandle(void* properties, cu::Allocation handle) {
  const GatePass pass;
  return call_driver(__func__, properties, SlabHeap::of_this_process().drivers_handle(handle));
}

// The calls that follow this one would be given handles that the driver no longer knows after a restore.
STOKER_EXPORT cu::Result cuMulticastCreate(cu::Allocation* handle, const void* properties) {
  if (has_ranks() && SlabHeap::of_this_process().was_attached()) return kNotSupported;
  const cu::Result result = call_driver(__func__, handle, properties);
  if (result == cu::kSuccess)
    SlabHeap::of_this_process().add_obstacle("uses multicast memory, on which a checkpoint would hang");
  return result;
}

STOKER_EXPORT cu::Result cuPointerSetAttribute(const void* value, int attribute, cu::Address address) {
  if (SlabHeap::of_this_process().contains(address)) return give_up_slabs("cuPointerSetAttribute");
  return call_driver(__func__, value, attribute, address);
}

// For programs that link to the driver, as compiled kernels' launchers do. None has more than eleven arguments.
#define STOKER_GATED(name)                                                                                       \
  STOKER_EXPORT cu::Result name(void* a, void* b, void* c, void* d, void* e, void* f, void* g, void* h, void* i, \
                                void* j, void* k) {                                                              \
    static void* const function = behind_gate(find_in_driver(__func__));                                         \
    return call(function, a, b, c, d, e, f, g, h, i, j, k);                                                      \
  }
STOKER_GATED(cuLaunchKernel)
STOKER_GATED(cuLaunchKernelEx)
STOKER_GATED(cuLaunchCooperativeKernel)
STOKER_GATED(cuGraphLaunch)
STOKER_GATED(cuPointerGetAttribute)
STOKER_GATED(cuMemcpy)
STOKER_GATED(cuMemcpyAsync)
STOKER_GATED(cuMemcpyHtoD_v2)
STOKER_GATED(cuMemcpyDtoH_v2)
STOKER_GATED(cuMemcpyDtoD_v2)
STOKER_GATED(cuMemcpyHtoDAsync_v2)
STOKER_GATED(cuMemcpyDtoHAsync_v2)
STOKER_GATED(cuMemcpyDtoDAsync_v2)
STOKER_GATED(cuMemsetD8_v2)
STOKER_GATED(cuMemsetD32_v2)
STOKER_GATED(cuMemsetD8Async)
STOKER_GATED(cuMemsetD32Async)
STOKER_GATED(cuStreamQuery)
STOKER_GATED(cuStreamSynchronize)
STOKER_GATED(cuEventQuery)
STOKER_GATED(cuEventSynchronize)
STOKER_GATED(cuCtxSynchronize)

// Python's multiprocessing ends its children this way, which passes by the handlers of exit().
STOKER_EXPORT void _exit(int status) {  // NOLINT(bugprone-reserved-identifier): it is the C library's
  note_exit(status);
  while (true) ::syscall(SYS_exit_group, status);
}

STOKER_EXPORT cu::Result cuGetProcAddress(const char* name, void** function, int version, uint64_t flags) {
  return substitute(call_driver(__func__, name, function, version, flags), name, version, function);
}

STOKER_EXPORT cu::Result cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags,
                                             void* status) {
  return substitute(call_driver(__func__, name, function, version, flags, status), name, version, function);
}

namespace {

struct Intercepted {
  std::string_view symbol;
  int since_version;  // from which cuGetProcAddress gives this symbol for its name without the suffix
  void* ours;
  bool only_for_ranks = false;
};

// Of two versions of a function, the newer comes first.
std::array<Intercepted, 20> intercepted() {
  return {
      {{"cuMemAlloc_v2", 3020, reinterpret_cast<void*>(cuMemAlloc_v2)},
       {"cuMemFree_v2", 3020, reinterpret_cast<void*>(cuMemFree_v2)},
       {"cuDevicePrimaryCtxReset_v2", 11000, reinterpret_cast<void*>(cuDevicePrimaryCtxReset_v2)},
       {"cuIpcGetMemHandle", 0, reinterpret_cast<void*>(cuIpcGetMemHandle)},
       {"cuCtxEnablePeerAccess", 0, reinterpret_cast<void*>(cuCtxEnablePeerAccess)},
       {"cuPointerSetAttribute", 0, reinterpret_cast<void*>(cuPointerSetAttribute)},
       {"cuGetProcAddress_v2", 12000, reinterpret_cast<void*>(cuGetProcAddress_v2)},
       {"cuGetProcAddress", 0, reinterpret_cast<void*>(cuGetProcAddress)},
       {"cuIpcOpenMemHandle_v2", 0, reinterpret_cast<void*>(cuIpcOpenMemHandle_v2), true},
       {"cuIpcCloseMemHandle", 0, reinterpret_cast<void*>(cuIpcCloseMemHandle), true},
       {"cuMemCreate", 0, reinterpret_cast<void*>(cuMemCreate)},
       {"cuMemImportFromShareableHandle", 0, reinterpret_cast<void*>(cuMemImportFromShareableHandle)},
       {"cuMemExportToShareableHandle", 0, reinterpret_cast<void*>(cuMemExportToShareableHandle)},
       {"cuMemRetainAllocationHandle", 0, reinterpret_cast<void*>(cuMemRetainAllocationHandle)},
       {"cuMemRelease", 0, reinterpret_cast<void*>(cuMemRelease)},
       {"cuMemMap", 0, reinterpret_cast<void*>(cuMemMap)},
       {"cuMemUnmap", 0, reinterpret_cast<void*>(cuMemUnmap)},
       {"cuMemSetAccess", 0, reinterpret_cast<void*>(cuMemSetAccess)},
       {"cuMemGetAllocationPropertiesFromHandle", 0, reinterpret_cast<void*>(cuMemGetAllocationPropertiesFromHandle)},
       {"cuMulticastCreate", 0, reinterpret_cast<void*>(cuMulticastCreate), true}}};
}

// Puts our function in the place of the one that cuGetProcAddress has found.
cu::Result substitute(cu::Result result, std::string_view name, int version, void** function) {
  if (result != cu::kSuccess || *function == nullptr) return result;
  if (needs_gate(name)) *function = behind_gate(*function);
  for (const Intercepted& each : intercepted()) {
    if (each.symbol.substr(0, each.symbol.find("_v2")) != name || version < each.since_version) continue;
    if (!each.only_for_ranks || has_ranks()) *function = each.ours;
    break;
  }
  return result;
}

void* ours_for_symbol(std::string_view symbol) {
  for (const Intercepted& each : intercepted()) {
    if (each.symbol == symbol && (!each.only_for_ranks || has_ranks())) return each.ours;
  }
  return nullptr;
}

void* dlsym_of_intercepted(void* library, const char* name) {
  void* const found = real_dlsym()(library, name);
  if (found == nullptr) return nullptr;
  if (!needs_gate(name)) return ours_for_symbol(name);
  // A search of the whole process finds this library's function, which has the gate already.
  return found == real_dlsym()(RTLD_DEFAULT, name) && found != find_in_driver(name) ? found : behind_gate(found);
}

}  // namespace

// This library's own look-ups, which the linker leads here, must find the driver's functions.
extern "C" void* __wrap_dlsym(void* library, const char* name) {  // NOLINT(bugprone-reserved-identifier)
  return real_dlsym()(library, name);
}

// A library that is preloaded before this one and asks for the next definition gets ours by the usual search.
extern "C" Dlsym stoker_choose_dlsym(void* library, const char* name) {
  const bool ours = library != RTLD_NEXT && name[0] == 'c' && (ours_for_symbol(name) != nullptr || needs_gate(name));
  return ours ? dlsym_of_intercepted : real_dlsym();
}

// The real dlsym looks at its return address to learn who is asking, so it must be reached by a jump.
__asm__(R"(
  .pushsection .text
  .globl dlsym
  .type dlsym, @function
dlsym:
  endbr64
  push %rdi
  push %rsi
  push %rax
  call stoker_choose_dlsym
  pop %rsi
  pop %rsi
  pop %rdi
  jmp *%rax
  .size dlsym, . - dlsym
  .popsection
)");

}  // namespace stoker
