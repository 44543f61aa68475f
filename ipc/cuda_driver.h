#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

// The few calls of libcuda.so.1 that regions and checkpoints need. They are declared here and found with dlopen, so
// that one build needs no CUDA toolkit and starts on hosts without a driver. A test holds them against cuda.h.
// Any thread may call.

namespace stoker::cu {

using Result = int;
using Device = int;
using Context = void*;
using Module = void*;
using Function = void*;
using Address = uint64_t;
using Allocation = uint64_t;
using Uuid = std::array<unsigned char, 16>;

inline constexpr Result kSuccess = 0;
inline constexpr Result kInvalidValue = 1;
inline constexpr Result kOutOfMemory = 2;
inline constexpr Result kNotInitialized = 3;
inline constexpr Result kNotFound = 500;
inline constexpr Result kNotReady = 600;

inline constexpr int kPinned = 1;
inline constexpr int kPosixDescriptor = 1;
inline constexpr int kOnDevice = 1;
inline constexpr int kMinimumGranularity = 0;
inline constexpr int kRead = 1;
inline constexpr int kReadWrite = 3;
inline constexpr int kStackLimit = 0;
inline constexpr int kPrintfLimit = 1;
inline constexpr int kHeapLimit = 2;

struct Location {
  int type = kOnDevice;
  int id = 0;
};

struct AllocationProperties {
  int type = kPinned;
  int handle_types = kPosixDescriptor;
  Location location;
  uint64_t for_windows = 0;
  uint8_t compression = 0;
  uint8_t for_rdma = 0;
  uint16_t usage = 0;
  uint32_t reserved = 0;
};

struct Access {
  Location location;
  int flags = 0;
};

struct LockArguments {
  uint32_t timeout_ms = 0;  // 0 waits for ever
  std::array<uint32_t, 15> reserved{};
};

struct UuidPair {
  Uuid from;
  Uuid to;
};

struct RestoreArguments {
  const UuidPair* pairs = nullptr;
  uint32_t pair_count = 0;
  std::array<uint32_t, 13> reserved{};
};

struct NoArguments {
  std::array<uint64_t, 8> reserved{};
};

// Null if the driver is too old to have the symbol. Throws an Error if there is no driver.
void* find_symbol(const char* symbol);

// "out of memory (CUDA error 2)"
std::string describe(Result result);

void check(Result result, const char* symbol);

// "GPU-...", as nvidia-smi prints it. Parsing throws an Error for any other text.
std::string format_uuid(const Uuid& uuid);
Uuid parse_uuid(const std::string& text);

template <typename... Args>
struct Call {
  const char* symbol;

  bool exists() const { return find_symbol(symbol) != nullptr; }

  Result attempt(Args... args) const {
    const auto function = reinterpret_cast<Result (*)(Args...)>(find_symbol(symbol));
    return function != nullptr ? function(args...) : kNotFound;
  }

  // Throws an Error that names the call.
  void operator()(Args... args) const { check(attempt(args...), symbol); }
};

inline constexpr Call<unsigned> init{"cuInit"};
inline constexpr Call<Result, const char**> error_string{"cuGetErrorString"};
inline constexpr Call<int*> driver_version{"cuDriverGetVersion"};

inline constexpr Call<int*> device_count{"cuDeviceGetCount"};
inline constexpr Call<Device*, int> device_at{"cuDeviceGet"};
inline constexpr Call<char*, int, Device> device_name{"cuDeviceGetName"};
inline constexpr Call<Uuid*, Device> device_uuid{"cuDeviceGetUuid_v2"};
inline constexpr Call<size_t*, Device> device_bytes{"cuDeviceTotalMem_v2"};

inline constexpr Call<Context*, Device> retain_primary_context{"cuDevicePrimaryCtxRetain"};
inline constexpr Call<Device> release_primary_context{"cuDevicePrimaryCtxRelease_v2"};
inline constexpr Call<Device, unsigned*, int*> primary_context_state{"cuDevicePrimaryCtxGetState"};
inline constexpr Call<Context*> current_context{"cuCtxGetCurrent"};
inline constexpr Call<Device*> context_device{"cuCtxGetDevice"};
inline constexpr Call<Context> push_context{"cuCtxPushCurrent_v2"};
inline constexpr Call<Context*> pop_context{"cuCtxPopCurrent_v2"};
inline constexpr Call<> synchronize{"cuCtxSynchronize"};
inline constexpr Call<int, size_t> set_limit{"cuCtxSetLimit"};
inline constexpr Call<size_t*, size_t*> free_and_total_bytes{"cuMemGetInfo_v2"};

inline constexpr Call<size_t*, const AllocationProperties*, int> granularity{"cuMemGetAllocationGranularity"};
inline constexpr Call<Address*, size_t, size_t, Address, uint64_t> reserve_addresses{"cuMemAddressReserve"};
inline constexpr Call<Address, size_t> free_addresses{"cuMemAddressFree"};
inline constexpr Call<Allocation*, size_t, const AllocationProperties*, uint64_t> allocate{"cuMemCreate"};
inline constexpr Call<Allocation*, void*> retain_allocation_at{"cuMemRetainAllocationHandle"};
inline constexpr Call<Allocation> release_allocation{"cuMemRelease"};
inline constexpr Call<void*, Allocation, int, uint64_t> export_allocation{"cuMemExportToShareableHandle"};
inline constexpr Call<Allocation*, void*, int> import_allocation{"cuMemImportFromShareableHandle"};
inline constexpr Call<Address, size_t, size_t, Allocation, uint64_t> map{"cuMemMap"};
inline constexpr Call<Address, size_t> unmap{"cuMemUnmap"};
inline constexpr Call<Address, size_t, const Access*, size_t> set_access{"cuMemSetAccess"};

inline constexpr Call<Address*, size_t> allocate_plainly{"cuMemAlloc_v2"};
inline constexpr Call<Address, Address, size_t> copy{"cuMemcpy"};
inline constexpr Call<void*, size_t, unsigned> pin{"cuMemHostRegister_v2"};
inline constexpr Call<void*> unpin{"cuMemHostUnregister"};
inline constexpr Call<Address*, void*, unsigned> address_of_pinned{"cuMemHostGetDevicePointer_v2"};

inline constexpr Call<Module*, const void*> load_module{"cuModuleLoadData"};
inline constexpr Call<Function*, Module, const char*> find_function{"cuModuleGetFunction"};
inline constexpr Call<Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**,
                      void**>
    launch{"cuLaunchKernel"};

inline constexpr Call<int, int*> process_state{"cuCheckpointProcessGetState"};
inline constexpr Call<int, LockArguments*> lock_process{"cuCheckpointProcessLock"};
inline constexpr Call<int, NoArguments*> checkpoint_process{"cuCheckpointProcessCheckpoint"};
inline constexpr Call<int, RestoreArguments*> restore_process{"cuCheckpointProcessRestore"};
inline constexpr Call<int, NoArguments*> unlock_process{"cuCheckpointProcessUnlock"};

}  // namespace stoker::cu
