#include "worker/backends/cuda/cuda_device.h"

#include "base/error.h"
#include "base/log.h"
#include "base/units.h"
#include "kernels/cuda/support/runtime.h"
#include "worker/backends/background_submit.h"
#include "worker/backends/cuda/activations.h"
#include "worker/backends/cuda/cuda_backend.h"
#include "worker/backends/cuda/lane.h"
#include "worker/backends/cuda/upload.h"

namespace stoker::cuda {
namespace {

constexpr int kOldestComputeCapability = 80;

struct MemoryInfo {
  size_t free_bytes = 0;
  size_t total_bytes = 0;
};

MemoryInfo memory_info() {
  MemoryInfo info;
  check(cudaMemGetInfo(&info.free_bytes, &info.total_bytes), "measure the GPU's memory");
  return info;
}

class CudaDevice final : public Device {
 public:
  uint64_t free_bytes() override { return memory_info().free_bytes; }
  uint64_t total_bytes() override { return memory_info().total_bytes; }

  uint64_t instance_bytes(const Architecture& architecture, const BackendLimits& limits, int decode_sms) override {
    constexpr uint64_t kContextBytes = 640 * kMiB;  // with kernels, graphs, workspaces and what tuning borrows
    constexpr uint64_t kLaneBytes = 128 * kMiB;     // a second set of graphs and workspaces, and two green contexts
    const uint64_t bytes = kContextBytes + Activations(nullptr, architecture, limits).bytes;
    if (decode_sms == 0) return bytes;
    return bytes + kLaneBytes + Activations(nullptr, architecture, decode_lane_limits(limits)).bytes;
  }

  std::byte* allocate(uint64_t bytes) override { return allocated_.emplace_back(bytes).data(); }

  void upload(std::byte* to, uint64_t bytes, const FillFunction& fill) override { cuda::upload(to, bytes, fill); }

  void clear(std::byte* memory, uint64_t bytes) override {
    check(cudaMemset(memory, 0, bytes), "clear GPU memory");
    check(cudaDeviceSynchronize(), "clear GPU memory");
  }

  std::unique_ptr<Backend> make_backend(const Architecture& architecture, const BackendLimits& limits) override {
    return make_cuda_backend(architecture, limits);
  }

  Lanes make_lanes(const Architecture& architecture, const BackendLimits& limits, int decode_sms) override {
    if (decode_sms == 0) return {.main = make_backend(architecture, limits)};
    auto [decode, prefill] = SmShare::split(decode_sms);
    log_info("decoding on {} SMs and prefilling on {}", decode->gpu().sm_count, prefill->gpu().sm_count);
    return {.main = make_lane(std::move(decode), architecture, decode_lane_limits(limits)),
            .prefill = submit_in_background(make_lane(std::move(prefill), architecture, limits))};
  }

 private:
  std::vector<DeviceBuffer<std::byte>> allocated_;
};

}  // namespace

std::unique_ptr<Device> open_gpu(int index) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    fail_input("cannot use cuda:{}: {}; it needs a GPU and NVIDIA driver 580 or later, or use the device cpu", index,
               cudaGetErrorString(status));
  }
  if (index >= count) fail_input("cannot use cuda:{}: this process sees {} GPU{}", index, count, count == 1 ? "" : "s");
  check(cudaSetDevice(index), "open the GPU");
  if (current_gpu().compute_capability < kOldestComputeCapability) {
    fail_input("cannot use cuda:{}: the {} has no bf16 tensor cores; use the device cpu", index, current_gpu().name);
  }
  // The driver sets hundreds of megabytes aside for these, which a snapshot would hold. It grows the stack on demand.
  for (const cudaLimit limit : {cudaLimitStackSize, cudaLimitMallocHeapSize, cudaLimitPrintfFifoSize}) {
    // A context that has already run kernels refuses the last two, and is then merely larger.
    if (cudaDeviceSetLimit(limit, 0) != cudaSuccess) cudaGetLastError();
  }
  return std::make_unique<CudaDevice>();
}

}  // namespace stoker::cuda
