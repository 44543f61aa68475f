#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/mapping.h"
#include "kernels/cpu/kernels.h"
#include "worker/backends/backend.h"
#include "worker/model/forward_pass.h"

namespace stoker {

// Runs a model's ForwardPass on the CPU, with activations in float. One thread calls it.
class CpuDecoder {
 public:
  // `kernels` outlives it.
  CpuDecoder(const Architecture& architecture, const BackendLimits& limits, cpu::Kernels& kernels);

  static uint64_t scratch_bytes(const Architecture& architecture, const BackendLimits& limits);

  // Runs the layers on the tokens and writes their keys and values. Returns the final states of `wanted_rows`.
  std::vector<float> forward(const BackendMemory& memory, std::span<const int32_t> tokens,
                             std::span<const cpu::TokenPlace> places, std::span<const int> wanted_rows);

  // [states][vocab], valid until the next call on this object.
  std::span<const float> logits(const BackendMemory& memory, std::span<const float> states);

  // Gives the scratch memory back to the system, so that a snapshot does not hold it.
  void release_scratch() { scratch_ = {}; }

 private:
  struct Buffers;
  class Step;

  std::byte* scratch();

  Architecture architecture_;
  ForwardPass pass_;
  uint64_t scratch_bytes_;
  cpu::Kernels& kernels_;
  Mapping scratch_;
};

}  // namespace stoker
