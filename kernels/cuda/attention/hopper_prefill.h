#pragma once

#include <cuda.h>

#include "kernels/cuda/attention/params.h"
#include "kernels/cuda/support/runtime.h"

namespace stoker::attention {

// Flash attention on TMA and wgmma, for sm_90 alone.
class HopperPrefill {
 public:
  explicit HopperPrefill(const PagedCache& cache);

  static KeySplit split_keys(std::span<const PrefillSequence> sequences, const KvLayout& layout, int group);

  void launch(const Params& params, cudaStream_t stream) const;

 private:
  CUtensorMap pages_;
  cuda::DeviceBuffer<unsigned> tiles_drawn_;  // zero between kernels
};

}  // namespace stoker::attention
