// Puts the slab heap between a program and the NVIDIA driver. A program finds the driver's functions in one of three
// ways: by linking to them, through dlsym, or through cuGetProcAddress, as every CUDA runtime does.

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <string_view>

#include "worker/preload/gpu/slab_heap.h"

#define STOKER_EXPORT extern "C" __attribute__((visibility("default")))

namespace stoker {
namespace {

using Dlsym = void* (*)(void* library, const char* name);

constexpr cu::Result kNotSupported = 801;

Dlsym real_dlsym() {
  static std::atomic<Dlsym> found;
  if (found == nullptr) found = reinterpret_cast<Dlsym>(::dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34"));
  return found;
}

template <typename... Args>
cu::Result call_driver(const char* name, Args... args) {
  static void* const driver = ::dlopen("libcuda.so.1", RTLD_NOW);
  const auto function =
      reinterpret_cast<cu::Result (*)(Args...)>(driver != nullptr ? real_dlsym()(driver, name) : nullptr);
  return function != nullptr ? function(args...) : cu::kNotFound;
}

// The driver offers these only for memory of its own.
cu::Result refuse(std::string_view what) {
  const std::string line =
      formatted("stoker: {} is not possible with slabs; set `slabs = false` for this worker\n", what);
  std::ignore = ::write(STDERR_FILENO, line.data(), line.size());
  return kNotSupported;
}

void* ours_for_version(std::string_view name, int version);

}  // namespace

STOKER_EXPORT cu::Result cuMemAlloc_v2(cu::Address* address, size_t bytes) {
  const std::optional<cu::Result> result = SlabHeap::of_this_process().allocate(address, bytes);
  return result ? *result : call_driver(__func__, address, bytes);
}

STOKER_EXPORT cu::Result cuMemFree_v2(cu::Address address) {
  return SlabHeap::of_this_process().free(address) ? cu::kSuccess : call_driver(__func__, address);
}

STOKER_EXPORT cu::Result cuDevicePrimaryCtxReset_v2(cu::Device device) {
  if (device == 0) SlabHeap::of_this_process().free_all();
  return call_driver(__func__, device);
}

STOKER_EXPORT cu::Result cuIpcGetMemHandle(void* handle, cu::Address address) {
  if (SlabHeap::of_this_process().contains(address)) return refuse("sharing memory through cudaIpcGetMemHandle");
  return call_driver(__func__, handle, address);
}

STOKER_EXPORT cu::Result cuCtxEnablePeerAccess(cu::Context /*peer*/, unsigned /*flags*/) {
  return refuse("access from one GPU to another");
}

STOKER_EXPORT cu::Result cuGetProcAddress(const char* name, void** function, int version, uint64_t flags) {
  const cu::Result result = call_driver(__func__, name, function, version, flags);
  if (void* ours = result == cu::kSuccess && *function != nullptr ? ours_for_version(name, version) : nullptr)
    *function = ours;
  return result;
}

STOKER_EXPORT cu::Result cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags,
                                             void* status) {
  const cu::Result result = call_driver(__func__, name, function, version, flags, status);
  if (void* ours = result == cu::kSuccess && *function != nullptr ? ours_for_version(name, version) : nullptr)
    *function = ours;
  return result;
}

namespace {

struct Intercepted {
  std::string_view symbol;
  int since_version;  // from which cuGetProcAddress gives this symbol for its name without the suffix
  void* ours;
};

// Of two versions of a function, the newer comes first.
std::array<Intercepted, 7> intercepted() {
  return {{{"cuMemAlloc_v2", 3020, reinterpret_cast<void*>(cuMemAlloc_v2)},
           {"cuMemFree_v2", 3020, reinterpret_cast<void*>(cuMemFree_v2)},
           {"cuDevicePrimaryCtxReset_v2", 11000, reinterpret_cast<void*>(cuDevicePrimaryCtxReset_v2)},
           {"cuIpcGetMemHandle", 0, reinterpret_cast<void*>(cuIpcGetMemHandle)},
           {"cuCtxEnablePeerAccess", 0, reinterpret_cast<void*>(cuCtxEnablePeerAccess)},
           {"cuGetProcAddress_v2", 12000, reinterpret_cast<void*>(cuGetProcAddress_v2)},
           {"cuGetProcAddress", 0, reinterpret_cast<void*>(cuGetProcAddress)}}};
}

void* ours_for_version(std::string_view name, int version) {
  for (const Intercepted& each : intercepted()) {
    if (each.symbol.substr(0, each.symbol.find("_v2")) == name && version >= each.since_version) return each.ours;
  }
  return nullptr;
}

void* ours_for_symbol(std::string_view symbol) {
  for (const Intercepted& each : intercepted()) {
    if (each.symbol == symbol) return each.ours;
  }
  return nullptr;
}

void* dlsym_of_intercepted(void* library, const char* name) {
  return real_dlsym()(library, name) != nullptr ? ours_for_symbol(name) : nullptr;
}

}  // namespace

// A library that is preloaded before this one and asks for the next definition gets ours by the usual search.
extern "C" Dlsym stoker_choose_dlsym(void* library, const char* name) {
  const bool ours = library != RTLD_NEXT && name[0] == 'c' && ours_for_symbol(name) != nullptr;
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
