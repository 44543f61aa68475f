#include "kernels/cuda/support/runtime.h"

#include <map>
#include <mutex>

#include "base/error.h"
#include "base/units.h"
#include "kernels/cuda/support/sm_share.h"

namespace stoker::cuda {
namespace {

GpuInfo describe_gpu(int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "read the GPU's properties");
  return {.name = properties.name,
          .compute_capability = properties.major * 10 + properties.minor,
          .sm_count = properties.multiProcessorCount,
          .l2_bytes = static_cast<size_t>(properties.l2CacheSize),
          .max_shared_bytes = properties.sharedMemPerBlockOptin};
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // reported here, so the next caller must not find it
  fail("cannot {}: {} ({})", action, cudaGetErrorString(status), cudaGetErrorName(status));
}

const GpuInfo& current_gpu() {
  if (const SmShare* share = SmShare::current()) return share->gpu();
  static std::mutex mutex;
  static std::map<int, GpuInfo> known;
  int device = 0;
  check(cudaGetDevice(&device), "find the current GPU");
  const std::lock_guard lock(mutex);
  if (!known.contains(device)) known.emplace(device, describe_gpu(device));
  return known.at(device);
}

void* driver_function(const char* name) {
  // Not the toolkit's own version: a driver refuses one that is newer than itself.
  constexpr unsigned kVersion = 13000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kVersion, cudaEnableDefault), "reach the GPU driver");
  if (function == nullptr) fail("cannot use the GPU driver: it has no {}", name);
  return function;
}

void* allocate_device(size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), formatted("allocate {} of GPU memory", format_bytes(bytes)).c_str());
  return memory;
}

void* allocate_pinned(size_t bytes) {
  void* memory = nullptr;
  check(cudaMallocHost(&memory, bytes), formatted("pin {} of host memory", format_bytes(bytes)).c_str());
  return memory;
}

void copy_and_wait(void* to, const void* from, size_t bytes) {
  check(cudaDeviceSynchronize(), "finish the GPU's work");
  check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "copy GPU memory");
  // A copy from pageable memory returns once it is staged, and our streams do not wait for the default one.
  check(cudaDeviceSynchronize(), "finish a copy of GPU memory");
}

Stream::Stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a CUDA stream");
  stream_.reset(stream);
}

void Stream::wait() const { check(cudaStreamSynchronize(*this), "finish the GPU's work"); }

Event::Event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "create a CUDA event");
  event_.reset(event);
}

void Event::record(cudaStream_t stream) const { check(cudaEventRecord(*this, stream), "record a CUDA event"); }

void Event::wait() const { check(cudaEventSynchronize(*this), "finish the GPU's work"); }

Graph::Graph(cudaStream_t stream, const std::function<void()>& enqueue) {
  Owned<cudaGraph_t, cudaGraphDestroy> captured;
  const auto end_capture = [&] {
    cudaGraph_t graph = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream, &graph);
    captured.reset(graph);
    return status;
  };
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "begin a CUDA graph");
  try {
    enqueue();
  } catch (...) {
    end_capture();
    throw;
  }
  check(end_capture(), "capture a CUDA graph");
  cudaGraphExec_t graph = nullptr;
  check(cudaGraphInstantiate(&graph, captured.get(), 0), "instantiate a CUDA graph");
  graph_.reset(graph);
}

void Graph::launch(cudaStream_t stream) const { check(cudaGraphLaunch(graph_.get(), stream), "launch a CUDA graph"); }

}  // namespace stoker::cuda
