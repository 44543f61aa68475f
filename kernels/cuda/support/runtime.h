#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

// Owners for the CUDA runtime's objects. All act on the calling thread's current device, and throw Error on failure.

namespace stoker::cuda {

// Throws "cannot ACTION: the runtime's reason (its name)" unless `status` is success.
void check(cudaError_t status, const char* action);

struct GpuInfo {
  std::string name;
  int compute_capability = 0;  // 90 for Hopper
  int sm_count = 0;
  size_t l2_bytes = 0;
  size_t max_shared_bytes = 0;  // for one block, after opting in
};

// The current device. It is asked once; the result lasts as long as the process. Any thread may call.
const GpuInfo& current_gpu();

// A function of the driver's API, which is reached this way so that nothing links libcuda.
void* driver_function(const char* name);

// A std::unique_ptr for a C handle that `destroy` releases.
template <auto destroy>
struct Destroyer {
  void operator()(auto* handle) const { destroy(handle); }
};
template <typename Handle, auto destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<destroy>>;

void* allocate_device(size_t bytes);
void* allocate_pinned(size_t bytes);

// An uninitialised array.
template <typename T, auto allocate, auto release>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t count) : data_(static_cast<T*>(allocate(count * sizeof(T)))), count_(count) {}

  T* data() const { return data_.get(); }
  size_t size() const { return count_; }
  size_t bytes() const { return count_ * sizeof(T); }

 private:
  Owned<T*, release> data_;
  size_t count_ = 0;
};

template <typename T>
using DeviceBuffer = Buffer<T, allocate_device, cudaFree>;
// Host memory that kernels can also address.
template <typename T>
using PinnedBuffer = Buffer<T, allocate_pinned, cudaFreeHost>;

// Waits for the device, copies in any direction, and waits for the copy.
void copy_and_wait(void* to, const void* from, size_t bytes);

template <typename T>
DeviceBuffer<T> to_device(const std::vector<T>& values) {
  DeviceBuffer<T> buffer(values.size());
  copy_and_wait(buffer.data(), values.data(), buffer.bytes());
  return buffer;
}

template <typename T>
std::vector<T> to_host(const T* values, size_t count) {
  std::vector<T> result(count);
  copy_and_wait(result.data(), values, count * sizeof(T));
  return result;
}

template <typename T>
std::vector<T> to_host(const DeviceBuffer<T>& buffer) {
  return to_host(buffer.data(), buffer.size());
}

// Does not synchronise with the default stream.
class Stream {
 public:
  Stream();

  operator cudaStream_t() const { return stream_.get(); }
  void wait() const;

 private:
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
};

class Event {
 public:
  explicit Event(unsigned flags = cudaEventDisableTiming);

  operator cudaEvent_t() const { return event_.get(); }
  void record(cudaStream_t stream) const;
  void wait() const;

 private:
  Owned<cudaEvent_t, cudaEventDestroy> event_;
};

// The work that `enqueue` puts on `stream`, captured once and replayed with the same addresses.
class Graph {
 public:
  Graph(cudaStream_t stream, const std::function<void()>& enqueue);

  void launch(cudaStream_t stream) const;

 private:
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> graph_;
};

}  // namespace stoker::cuda
