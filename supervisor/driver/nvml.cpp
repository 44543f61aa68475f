#include "supervisor/driver/nvml.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/text.h"

namespace stoker::nvml {
namespace {

using Result = int;
using Device = void*;

constexpr Result kSuccess = 0;

struct Memory {
  uint64_t total;
  uint64_t free;
  uint64_t used;
};

struct ProcessUse {
  uint32_t pid;
  uint64_t bytes;  // all ones if that is not known
  std::array<uint32_t, 2> mig_ids;
};

template <typename Return = Result, typename... Args>
Return attempt(const char* symbol, Args... args) {
  static void* const library = ::dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  void* function = library != nullptr ? ::dlsym(library, symbol) : nullptr;
  if (function == nullptr) fail("cannot load {} from the NVIDIA driver's libnvidia-ml.so.1", symbol);
  return reinterpret_cast<Return (*)(Args...)>(function)(args...);
}

void check(Result result, std::string_view what) {
  if (result != kSuccess) fail("cannot {}: {}", what, attempt<const char*>("nvmlErrorString", result));
}

Device find_device(const std::string& uuid) {
  initialise();
  Device device = nullptr;
  check(attempt("nvmlDeviceGetHandleByUUID", uuid.c_str(), &device), "find the GPU " + one_line(uuid));
  return device;
}

}  // namespace

void initialise() {
  static const Result result = attempt("nvmlInit_v2");
  check(result, "initialise NVML");
}

std::string driver_version() {
  initialise();
  std::array<char, 80> text{};
  check(attempt("nvmlSystemGetDriverVersion", text.data(), unsigned{text.size()}), "read the driver's version");
  return text.data();
}

std::vector<std::string> gpu_uuids() {
  initialise();
  unsigned count = 0;
  check(attempt("nvmlDeviceGetCount_v2", &count), "count the GPUs");
  std::vector<std::string> uuids;
  for (unsigned index = 0; index < count; ++index) {
    Device device = nullptr;
    std::array<char, 96> text{};
    if (attempt("nvmlDeviceGetHandleByIndex_v2", index, &device) != kSuccess) continue;  // a cgroup forbids it
    check(attempt("nvmlDeviceGetUUID", device, text.data(), unsigned{text.size()}), "read a GPU's UUID");
    uuids.emplace_back(text.data());
  }
  return uuids;
}

uint64_t free_bytes(const std::string& gpu_uuid) {
  Memory memory{};
  check(attempt("nvmlDeviceGetMemoryInfo", find_device(gpu_uuid), &memory), "read the free memory of " + gpu_uuid);
  return memory.free;
}

uint64_t process_bytes(const std::string& gpu_uuid, const std::vector<int32_t>& pids) {
  std::vector<ProcessUse> all(1024);
  auto count = static_cast<unsigned>(all.size());
  check(attempt("nvmlDeviceGetComputeRunningProcesses_v3", find_device(gpu_uuid), &count, all.data()),
        "list the processes of " + gpu_uuid);
  all.resize(count);
  uint64_t bytes = 0;
  for (const ProcessUse& use : all) {
    if (use.bytes != UINT64_MAX && std::ranges::count(pids, static_cast<int32_t>(use.pid)) > 0) bytes += use.bytes;
  }
  return bytes;
}

double energy_joules(const std::string& gpu_uuid) {
  uint64_t millijoules = 0;
  check(attempt("nvmlDeviceGetTotalEnergyConsumption", find_device(gpu_uuid), &millijoules),
        "read the energy counter of " + gpu_uuid);
  return static_cast<double>(millijoules) / 1000;
}

}  // namespace stoker::nvml
