#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/gemm/projector.h"
#include "kernels/cuda/gemm/tuning.h"
#include "kernels/cuda/support/runtime.h"
#include "worker/backends/cuda/activations.h"
#include "worker/backends/cuda/projections.h"
#include "worker/backends/cuda/step.h"

namespace stoker::cuda {

// A model's ForwardPass as a sequence of kernels, from tokens to logits. The activations' memory must be present during
// each call and until the work that it enqueued has finished.
class Decoder {
 public:
  Decoder(const Architecture& architecture, const BackendMemory& memory, const Activations& activations);

  // Chooses a method for each projection at each row bucket within the limits, from `saved` or else by timing, and runs
  // each once, so that its kernel is loaded. `padding` describes max_padded_rows() padding rows. Returns the tuning.
  std::string tune(std::string_view saved, const BackendLimits& limits, const StepArrays& padding, cudaStream_t stream);

  // Enqueues a step's layers. `sampled` holds the tokens that the step before it chose. The arrays are in device
  // memory.
  void forward(const StepShape& shape, const StepArrays& arrays, const int32_t* sampled, cudaStream_t stream) const;

  // After forward(), enqueues the logits of up to max_padded_sequences() rows, and leaves them in the activations.
  // `rows` is in device memory, or null for the first `count`.
  void project_logits(const int32_t* rows, int count, cudaStream_t stream) const;

 private:
  struct Step;

  const Method& method_for(ProjectionShape shape) const;

  Architecture architecture_;
  Projections projections_;
  Activations activations_;
  std::vector<DeviceBuffer<float>> frequencies_;  // of each RoPE
  PagedAttention attention_;
  Projector projector_;
  Tuning tuning_;
};

}  // namespace stoker::cuda
