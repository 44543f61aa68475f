#include <type_traits>

#include "base/log.h"
#include "worker/backends/cuda/cuda_device.h"

// The module's only export: kCudaEntryPoint.
extern "C" [[gnu::visibility("default")]] stoker::Device* stoker_open_cuda_device(int index) {
  // The module has its own copy of the log. It runs in workers, whose output the supervisor stamps.
  stoker::set_log_style(stoker::LogStyle::kBare);
  return stoker::cuda::open_gpu(index).release();
}

static_assert(std::is_same_v<decltype(&stoker_open_cuda_device), stoker::OpenCudaDevice>);
