#include <cuda.h>

#include <string_view>
#include <type_traits>

#include "ipc/cuda_driver.h"

namespace stoker::cu {
namespace {

// Passed alike, and if they are pointers to something known, to things of one size.
template <typename Ours, typename Theirs>
constexpr bool compatible() {
  using OurTarget = std::remove_pointer_t<Ours>;
  using TheirTarget = std::remove_pointer_t<Theirs>;
  if constexpr (std::is_void_v<OurTarget>) {
    return std::is_pointer_v<Theirs>;
  } else {
    return std::is_pointer_v<Ours> == std::is_pointer_v<Theirs> && sizeof(OurTarget) == sizeof(TheirTarget);
  }
}

template <typename... Ours, typename... Theirs>
constexpr bool agree(Call<Ours...> ours, CUresult (* /*theirs*/)(Theirs...), std::string_view symbol) {
  return ours.symbol == symbol && (compatible<Ours, Theirs>() && ...);
}

// cuda.h renames some functions with macros, so the name is expanded before it is quoted.
#define QUOTED(symbol) #symbol
#define CHECK_CALL(ours, theirs) static_assert(agree(ours, theirs, QUOTED(theirs)))

CHECK_CALL(init, cuInit);
CHECK_CALL(error_string, cuGetErrorString);
CHECK_CALL(driver_version, cuDriverGetVersion);
CHECK_CALL(device_count, cuDeviceGetCount);
CHECK_CALL(device_at, cuDeviceGet);
CHECK_CALL(device_name, cuDeviceGetName);
CHECK_CALL(primary_context_state, cuDevicePrimaryCtxGetState);
CHECK_CALL(current_context, cuCtxGetCurrent);
CHECK_CALL(allocate_plainly, cuMemAlloc);
CHECK_CALL(device_uuid, cuDeviceGetUuid);
CHECK_CALL(device_bytes, cuDeviceTotalMem);
CHECK_CALL(retain_primary_context, cuDevicePrimaryCtxRetain);
CHECK_CALL(release_primary_context, cuDevicePrimaryCtxRelease);
CHECK_CALL(context_device, cuCtxGetDevice);
CHECK_CALL(push_context, cuCtxPushCurrent);
CHECK_CALL(pop_context, cuCtxPopCurrent);
CHECK_CALL(synchronize, cuCtxSynchronize);
CHECK_CALL(free_and_total_bytes, cuMemGetInfo);
CHECK_CALL(granularity, cuMemGetAllocationGranularity);
CHECK_CALL(reserve_addresses, cuMemAddressReserve);
CHECK_CALL(free_addresses, cuMemAddressFree);
CHECK_CALL(allocate, cuMemCreate);
CHECK_CALL(retain_allocation_at, cuMemRetainAllocationHandle);
CHECK_CALL(release_allocation, cuMemRelease);
CHECK_CALL(export_allocation, cuMemExportToShareableHandle);
CHECK_CALL(import_allocation, cuMemImportFromShareableHandle);
CHECK_CALL(map, cuMemMap);
CHECK_CALL(unmap, cuMemUnmap);
CHECK_CALL(set_access, cuMemSetAccess);
CHECK_CALL(set_limit, cuCtxSetLimit);
CHECK_CALL(copy, cuMemcpy);
CHECK_CALL(pin, cuMemHostRegister);
CHECK_CALL(unpin, cuMemHostUnregister);
CHECK_CALL(address_of_pinned, cuMemHostGetDevicePointer);
CHECK_CALL(load_module, cuModuleLoadData);
CHECK_CALL(find_function, cuModuleGetFunction);
CHECK_CALL(launch, cuLaunchKernel);
CHECK_CALL(process_state, cuCheckpointProcessGetState);
CHECK_CALL(lock_process, cuCheckpointProcessLock);
CHECK_CALL(checkpoint_process, cuCheckpointProcessCheckpoint);
CHECK_CALL(restore_process, cuCheckpointProcessRestore);
CHECK_CALL(unlock_process, cuCheckpointProcessUnlock);

static_assert(kSuccess == CUDA_SUCCESS && kInvalidValue == CUDA_ERROR_INVALID_VALUE);
static_assert(kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY && kNotInitialized == CUDA_ERROR_NOT_INITIALIZED);
static_assert(kNotFound == CUDA_ERROR_NOT_FOUND && kNotReady == CUDA_ERROR_NOT_READY);
static_assert(kPinned == CU_MEM_ALLOCATION_TYPE_PINNED && kOnDevice == CU_MEM_LOCATION_TYPE_DEVICE);
static_assert(kPosixDescriptor == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
static_assert(kMinimumGranularity == CU_MEM_ALLOC_GRANULARITY_MINIMUM);
static_assert(kRead == CU_MEM_ACCESS_FLAGS_PROT_READ && kReadWrite == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
static_assert(kStackLimit == CU_LIMIT_STACK_SIZE && kPrintfLimit == CU_LIMIT_PRINTF_FIFO_SIZE);
static_assert(kHeapLimit == CU_LIMIT_MALLOC_HEAP_SIZE);

static_assert(sizeof(UuidPair) == sizeof(CUcheckpointGpuPair) &&
              offsetof(UuidPair, to) == offsetof(CUcheckpointGpuPair, newUuid));
static_assert(offsetof(RestoreArguments, pair_count) == offsetof(CUcheckpointRestoreArgs, gpuPairsCount));
static_assert(offsetof(Location, id) == offsetof(CUmemLocation, id));
static_assert(offsetof(AllocationProperties, handle_types) == offsetof(CUmemAllocationProp, requestedHandleTypes));
static_assert(offsetof(AllocationProperties, location) == offsetof(CUmemAllocationProp, location));
static_assert(offsetof(AllocationProperties, compression) == offsetof(CUmemAllocationProp, allocFlags.compressionType));
static_assert(offsetof(AllocationProperties, usage) == offsetof(CUmemAllocationProp, allocFlags.usage));
static_assert(offsetof(Access, flags) == offsetof(CUmemAccessDesc, flags));
static_assert(offsetof(LockArguments, timeout_ms) == offsetof(CUcheckpointLockArgs, timeoutMs));

}  // namespace
}  // namespace stoker::cu
