#include "kernels/cuda/support/launch_config.h"

#include "kernels/cuda/support/runtime.h"

namespace stoker::cuda {

cudaFuncAttributes load_kernel(const void* kernel) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  return attributes;
}

LaunchConfig::LaunchConfig(const void* kernel, const LaunchShape& shape, cudaStream_t stream)
    : config_{shape.grid, shape.block, shape.shared_bytes, stream, attributes_.data(), 0} {
  const cudaFuncAttributes loaded = load_kernel(kernel);
  // Never lowered, because a graph may hold a launch that needs more.
  if (shape.shared_bytes > static_cast<size_t>(loaded.maxDynamicSharedSizeBytes)) {
    check(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(shape.shared_bytes)),
        "give a kernel its shared memory");
  }
  if (loaded.ptxVersion >= 90) {
    attributes_.at(config_.numAttrs++) = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                          .val = {.programmaticStreamSerializationAllowed = 1}};
  }
  if (shape.cluster > 0) {
    attributes_.at(config_.numAttrs++) = {.id = cudaLaunchAttributeClusterDimension,
                                          .val = {.clusterDim = {shape.cluster, 1, 1}}};
  }
}

}  // namespace stoker::cuda
