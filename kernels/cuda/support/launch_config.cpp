#include "kernels/cuda/support/launch_config.h"

#include "kernels/cuda/support/runtime.h"

namespace stoker::cuda {

LaunchConfig::LaunchConfig(const void* kernel, const LaunchShape& shape, cudaStream_t stream)
    : config_{shape.grid, shape.block, shape.shared_bytes, stream, attributes_.data(), 0} {
  allow_shared_bytes(kernel, shape.shared_bytes);
  if (current_gpu().compute_capability >= 90) {
    attributes_.at(config_.numAttrs++) = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                          .val = {.programmaticStreamSerializationAllowed = 1}};
  }
  if (shape.cluster > 0) {
    attributes_.at(config_.numAttrs++) = {.id = cudaLaunchAttributeClusterDimension,
                                          .val = {.clusterDim = {shape.cluster, 1, 1}}};
  }
}

}  // namespace stoker::cuda
