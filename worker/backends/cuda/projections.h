#pragma once

#include <cstdint>
#include <vector>

#include "kernels/cuda/gemm/projector.h"
#include "worker/backends/cuda/activations.h"
#include "worker/model/weight_layout.h"

namespace stoker::cuda {

// A model's projections, with their places in the regions and the activations. It only describes work, for the SmShare
// that is current when it is made.
class Projections {
 public:
  enum Part : uint8_t { kQkv, kOut, kGateUp, kDown, kLogits };

  Projections(const Architecture& architecture, const BackendMemory& memory, const Activations& activations);

  // `slots` are those of a RopeStore.
  Projection get(Part part, int layer, int rows, const int32_t* slots) const;

  // What has to be tuned: for each part and each row bucket within the limits, that projection in every layer.
  std::vector<std::vector<Projection>> all(const BackendLimits& limits, const int32_t* slots) const;

  Projector::Scratch scratch() const { return {activations_.normed, activations_.gate_up, activations_.quantized}; }
  const Bf16* embedding() const { return weight(layout_.embedding); }

 private:
  const Bf16* weight(uint64_t offset) const { return reinterpret_cast<const Bf16*>(memory_.weights + offset); }
  RmsNorm norm(uint64_t offset) const { return {weight(offset), architecture_.norm_epsilon}; }
  RopeStore rope(int layer, const int32_t* slots) const;
  Projection product(const WeightLayout::Matrix& matrix, Finish finish, int rows, const Bf16* input,
                     Bf16* output) const;

  Architecture architecture_;
  WeightLayout layout_;
  BackendMemory memory_;
  Activations activations_;
  int sms_;
};

}  // namespace stoker::cuda
