#pragma once

#include "kernels/cuda/attention/params.h"
#include "kernels/cuda/support/runtime.h"

namespace stoker::attention {

// Split-KV decode for sm_80 and later, with the memory in which blocks combine their parts of a head.
class Decode {
 public:
  Decode(int group, int head_dim);

  void launch(const Params& params, cudaStream_t stream) const;

 private:
  int sms_;
  cuda::DeviceBuffer<float> outputs_;
  cuda::DeviceBuffer<float> log_sums_;
  cuda::DeviceBuffer<unsigned> arrivals_;
};

}  // namespace stoker::attention
