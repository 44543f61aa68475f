#include <dlfcn.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "base/text.h"
#include "tests/support/fake_cuda/fake_cuda.h"

namespace stoker::fake {
namespace {

int setting(const char* name, int fallback) {
  const char* value = std::getenv(name);
  return value != nullptr ? static_cast<int>(std::strtol(value, nullptr, 10)) : fallback;
}

int gpu_count() { return this_process() != nullptr ? this_process()->gpu_count : 0; }

// As CUDA_VISIBLE_DEVICES and NVML know it.
std::string uuid_text(GpuId gpu) { return cu::format_uuid(uuid_of(gpu)).replace(0, 3, is_mig() ? "MIG" : "GPU"); }

// A context is its device's number, plus one.
thread_local std::vector<cu::Device> pushed;

cu::Context context_of(cu::Device device) { return reinterpret_cast<cu::Context>(intptr_t{device} + 1); }

}  // namespace

cu::Uuid uuid_of(GpuId gpu) {
  return {
      0xfa, 0xce, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, static_cast<uint8_t>(gpu >> 8), static_cast<uint8_t>(gpu)};
}

GpuId id_of(const cu::Uuid& uuid) { return uuid[14] << 8 | uuid[15]; }

std::vector<GpuId> host_gpus() {
  int lost = -1;
  if (const char* folder = std::getenv("FAKE_CUDA_FAULTS")) std::ifstream(std::string(folder) + "/lost") >> lost;
  std::vector<GpuId> gpus;
  for (int index = 0; index < setting("FAKE_CUDA_GPUS", 1); ++index) {
    if (index != lost) gpus.push_back(setting("FAKE_CUDA_HOST", 14) << 8 | index);
  }
  return gpus;
}

// As with the real driver, the list ends at the first that is not there.
std::vector<GpuId> visible_gpus() {
  std::vector<GpuId> here = host_gpus();
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (list == nullptr) return here;
  std::vector<GpuId> visible;
  for (const std::string_view name : split(list, ',')) {
    const auto found = std::ranges::find(here, name, uuid_text);
    if (found == here.end()) break;
    visible.push_back(*found);
  }
  return visible;
}

bool has_peer_access() { return setting("FAKE_CUDA_PEERS", 1) != 0; }
bool is_mig() { return setting("FAKE_CUDA_MIG", 0) != 0; }
int driver_version() { return setting("FAKE_CUDA_DRIVER", 580); }

cu::Device current_device() { return pushed.empty() ? -1 : pushed.back(); }

cu::Result enter_with_context(const char* call) { return !pushed.empty() ? enter(call) : kInvalidContext; }

FAKE_API cu::Result cuInit(unsigned /*flags*/) {
  if (this_process() == nullptr && visible_gpus().empty()) return kNoDevice;
  if (const cu::Result fault = injected(__func__)) return fault;
  initialise_this_process();
  return cu::kSuccess;
}

FAKE_API cu::Result cuGetErrorString(cu::Result result, const char** text) {
  *text = result == kNoDevice ? "no CUDA-capable device is detected" : "a fake error";
  return cu::kSuccess;
}

FAKE_API cu::Result cuDriverGetVersion(int* version) {
  *version = driver_version() < 580 ? 12080 : 13000;
  return cu::kSuccess;
}

FAKE_API cu::Result cuDeviceGetCount(int* count) {
  *count = gpu_count();
  return enter(__func__);
}

FAKE_API cu::Result cuDeviceGet(cu::Device* device, int index) {
  *device = index;
  return index < gpu_count() ? enter(__func__) : kInvalidDevice;
}

FAKE_API cu::Result cuDeviceGetName(char* name, int size, cu::Device /*device*/) {
  std::snprintf(name, size, "Fake GPU%s", is_mig() ? " MIG 1g.1gb" : "");
  return enter(__func__);
}

FAKE_API cu::Result cuDeviceGetUuid_v2(cu::Uuid* uuid, cu::Device device) {
  if (device >= gpu_count()) return kInvalidDevice;
  *uuid = uuid_of(this_process()->gpus.at(device));
  return enter(__func__);
}

FAKE_API cu::Result cuDeviceTotalMem_v2(size_t* bytes, cu::Device /*device*/) {
  *bytes = kGpuBytes;
  return enter(__func__);
}

FAKE_API cu::Result cuDevicePrimaryCtxRetain(cu::Context* context, cu::Device device) {
  if (device >= gpu_count()) return kInvalidDevice;
  *context = context_of(device);
  this_process()->contexts |= 1U << device;
  return enter(__func__);
}

FAKE_API cu::Result cuDevicePrimaryCtxRelease_v2(cu::Device /*device*/) { return enter(__func__); }

FAKE_API cu::Result cuDevicePrimaryCtxGetState(cu::Device device, unsigned* /*flags*/, int* active) {
  *active = device < gpu_count() && (this_process()->contexts >> device & 1) != 0 ? 1 : 0;
  return enter(__func__);
}

FAKE_API cu::Result cuCtxGetCurrent(cu::Context* context) {
  *context = context_of(current_device());
  return enter(__func__);
}

FAKE_API cu::Result cuCtxGetDevice(cu::Device* device) {
  *device = current_device();
  return enter_with_context(__func__);
}

FAKE_API cu::Result cuCtxEnablePeerAccess(cu::Context /*peer*/, unsigned /*flags*/) {
  return has_peer_access() ? enter_with_context(__func__) : kInvalidDevice;
}

// Like the real one, it gives the driver's own functions, whatever has been preloaded.
FAKE_API cu::Result cuGetProcAddress_v2(const char* name, void** function, int /*version*/, uint64_t /*flags*/,
                                        void* /*status*/) {
  void* driver = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  const auto plain_dlsym = reinterpret_cast<void* (*)(void*, const char*)>(::dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34"));
  *function = plain_dlsym(driver, (name + std::string("_v2")).c_str());
  if (*function == nullptr) *function = plain_dlsym(driver, name);
  return cu::kSuccess;
}

FAKE_API cu::Result cuCtxPushCurrent_v2(cu::Context context) {
  if (context == nullptr) return kInvalidContext;
  pushed.push_back(static_cast<cu::Device>(reinterpret_cast<intptr_t>(context) - 1));
  return enter(__func__);
}

FAKE_API cu::Result cuCtxPopCurrent_v2(cu::Context* context) {
  if (pushed.empty()) return kInvalidContext;
  *context = context_of(pushed.back());
  pushed.pop_back();
  return enter(__func__);
}

FAKE_API cu::Result cuCtxSetLimit(int /*limit*/, size_t /*value*/) { return enter_with_context(__func__); }

FAKE_API cu::Result cuCtxSynchronize() { return enter_with_context(__func__); }

// Where most calls wait for the restore, the real driver crashes in this one.
FAKE_API cu::Result cuStreamQuery(void* /*stream*/) {
  while (this_process() != nullptr && this_process()->state != kRunning) {
    if (this_process()->state == kCheckpointed) ::raise(SIGSEGV);
    std::this_thread::yield();
  }
  return enter_with_context(__func__);
}

FAKE_API cu::Result cuMemGetInfo_v2(size_t* free, size_t* total) {
  *free = free_bytes(this_process()->gpus.at(std::max(current_device(), 0)));
  *total = kGpuBytes;
  return enter_with_context(__func__);
}

FAKE_API int nvmlInit_v2() { return injected(__func__); }

FAKE_API const char* nvmlErrorString(int /*result*/) { return "a fake error"; }

FAKE_API int nvmlSystemGetDriverVersion(char* text, unsigned size) {
  std::snprintf(text, size, "%d.0.fake", driver_version());
  return injected(__func__);
}

FAKE_API int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = host_gpus().size();
  return injected(__func__);
}

FAKE_API int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t* device) {
  *device = host_gpus().at(index);
  return injected(__func__);
}

FAKE_API int nvmlDeviceGetUUID(uintptr_t device, char* text, unsigned size) {
  std::snprintf(text, size, "%s", cu::format_uuid(uuid_of(device)).c_str());
  return injected(__func__);
}

FAKE_API int nvmlDeviceGetHandleByUUID(const char* uuid, uintptr_t* device) {
  constexpr int kNvmlNotFound = 6;
  for (const GpuId gpu : host_gpus()) {
    *device = gpu;
    if (uuid_text(gpu) == uuid) return injected(__func__);
  }
  return kNvmlNotFound;
}

FAKE_API int nvmlDeviceGetComputeRunningProcesses_v3(uintptr_t device, unsigned* count,
                                                     std::array<uint64_t, 3>* pid_bytes_mig) {
  std::map<pid_t, uint64_t> processes;
  free_bytes(device, &processes);
  *count = 0;
  for (const auto& [pid, bytes] : processes) pid_bytes_mig[(*count)++] = {static_cast<uint64_t>(pid), bytes};
  return injected(__func__);
}

FAKE_API int nvmlDeviceGetMemoryInfo(uintptr_t device, std::array<uint64_t, 3>* total_free_used) {
  const uint64_t free = free_bytes(device);
  *total_free_used = {kGpuBytes, free, kGpuBytes - free};
  return injected(__func__);
}

}  // namespace stoker::fake
