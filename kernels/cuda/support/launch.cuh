#pragma once

#include <cuda_runtime.h>

#include <utility>

#include "kernels/cuda/support/launch_config.h"
#include "kernels/cuda/support/runtime.h"

// Programmatic dependent launch: code for Hopper and later may start while the kernels before it in the stream still
// run. In code for older GPUs the two device functions do nothing and launch() is a plain launch.

namespace stoker::cuda {

// Returns once every earlier kernel has finished and its writes are visible. In a kernel started by launch(), every
// thread calls it before it writes global memory or reads any that a kernel writes, and no block exits without it.
__device__ __forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block of this one has called this or exited.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape, cudaStream_t stream, Arguments&&... arguments) {
  const LaunchConfig config(reinterpret_cast<const void*>(kernel), shape, stream);
  check(cudaLaunchKernelEx(config.get(), kernel, std::forward<Arguments>(arguments)...), "launch a kernel");
}

}  // namespace stoker::cuda
