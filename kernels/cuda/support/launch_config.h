#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>

namespace stoker::cuda {

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  unsigned cluster = 0;  // blocks along x; 0 for a launch without clusters
};

// Describes the code that the driver has chosen for the current GPU. Its `ptxVersion` is the generation that it was
// compiled for, which on a GPU that the build does not know is an older one than the GPU's own.
cudaFuncAttributes load_kernel(const void* kernel);

// A programmatic dependent launch if the kernel's code is for Hopper or later, and otherwise a plain one, since older
// code lacks the wait. Making it gives the kernel its shared memory.
class LaunchConfig {
 public:
  LaunchConfig(const void* kernel, const LaunchShape& shape, cudaStream_t stream);
  LaunchConfig(LaunchConfig&&) = delete;

  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  std::array<cudaLaunchAttribute, 2> attributes_{};
  cudaLaunchConfig_t config_;
};

}  // namespace stoker::cuda
