#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "worker/backends/lanes.h"
#include "worker/model/weight_layout.h"

namespace stoker {

// What differs between the CPU and a GPU. One thread calls it.
class Device {
 public:
  virtual ~Device() = default;

  // All of its memory, used or not.
  virtual uint64_t total_bytes() = 0;

  // Bytes that could still be allocated.
  virtual uint64_t free_bytes() = 0;

  // What an instance needs beside the regions: its context and scratch space.
  virtual uint64_t instance_bytes(const Architecture& architecture, const BackendLimits& limits, int decode_sms) = 0;

  // Ordinary memory of this process, which no other can map. It lasts as long as the device.
  virtual std::byte* allocate(uint64_t bytes) = 0;

  // Writes `bytes` of device memory with what `fill` produces, on several threads, and waits for it. The offsets and
  // sizes that `fill` is given are multiples of 256, but for the last size.
  virtual void upload(std::byte* to, uint64_t bytes, const FillFunction& fill) = 0;

  // Sets device memory to zero and waits for it.
  virtual void clear(std::byte* memory, uint64_t bytes) = 0;

  // Throws a bad-input Error if this device cannot run the architecture. The device outlives its back ends.
  virtual std::unique_ptr<Backend> make_backend(const Architecture& architecture, const BackendLimits& limits) = 0;

  // One such back end, or on a GPU, unless `decode_sms` is 0, one on that many SMs and a prefill lane on the others.
  virtual Lanes make_lanes(const Architecture& architecture, const BackendLimits& limits, int decode_sms) = 0;
};

// Opens "cpu", "cpu:N" or "cuda:N". A GPU's primary context becomes current on the calling thread. The CUDA back end
// is a module that is loaded here, so the same program starts on hosts without the CUDA libraries.
// `cpu_threads` is for the CPU back end; 0 is one for each core.
std::unique_ptr<Device> open_device(const std::string& name, int cpu_threads = 0);

// The module exports one function of this type, with C linkage. The caller owns the result.
using OpenCudaDevice = Device* (*)(int index);
inline constexpr const char* kCudaModule = "stoker-cuda.so";
inline constexpr const char* kCudaEntryPoint = "stoker_open_cuda_device";

}  // namespace stoker
