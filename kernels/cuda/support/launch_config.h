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

// A programmatic dependent launch on Hopper and later, and a plain one before. Making it gives the kernel its shared
// memory.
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
