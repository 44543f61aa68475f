#pragma once

#include <array>
#include <cstddef>

#include "kernels/cuda/gemm/projection.h"
#include "worker/backends/backend.h"

namespace stoker::cuda {

// The buffers of a step, within one block of device memory. Those of attention, of the MLP and of the logits are never
// needed at the same time, so they overlap.
struct Activations {
  Activations(std::byte* block, const Architecture& architecture, const BackendLimits& limits);

  Bf16* hidden;                        // the residual stream
  Bf16* selected;                      // the rows of it that are sampled
  Bf16* normed;                        // for the Projector, and for a branch's output before its norm
  Fp8Rows quantized;                   // for the Projector
  Bf16* parts;                         // likewise
  std::array<float2*, 2> rotations{};  // for each RoPE
  Routing routing;
  uint32_t* masks;  // for the Sampler
  Bf16* qkv;
  Bf16* attended;
  std::byte* split_workspace;
  Bf16* widened = nullptr;  // for prefill from an FP8 cache
  int32_t widened_pages = 0;
  Bf16* gate_up;  // for the Projector
  Bf16* activated;
  Bf16* of_experts;  // a row for each choice, in the place of `gate_up`
  float* logits;
  int logits_stride;
  size_t bytes;
};

// The most sequences and rows in a step, padding included.
inline int max_padded_sequences(const BackendLimits& limits) {
  return row_bucket(std::min(limits.max_sequences, limits.max_step_tokens));
}
inline int max_padded_rows(const BackendLimits& limits) { return row_bucket(limits.max_step_tokens); }

}  // namespace stoker::cuda
