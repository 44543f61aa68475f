#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "kernels/cuda/gemm/projector.h"
#include "worker/backends/cuda/activations.h"
#include "worker/model/forward_pass.h"

namespace stoker::cuda {

// The projections within a model's operations, with their places in the regions and the activations. It only describes
// work, for the SmShare that is current when it is made.
class Projections {
 public:
  Projections(const Architecture& architecture, const BackendMemory& memory, const Activations& activations);

  const ForwardPass& pass() const { return pass_; }

  // `slots` are those of a RopeStore.
  Projection of(const ProjectQkv& operation, int rows, const int32_t* slots) const;
  // With Finish::kStore, it leaves the activation to what follows.
  Projection of(const ProjectGated& operation, int rows) const;
  // If the operation has an output norm, it stores its products for that.
  Projection of(const AddProjection& operation, int rows) const;
  // The router, gate and up, and down.
  std::array<Projection, 3> of(const MixExperts& operation, int rows) const;
  Projection logits(int rows) const;

  // What has to be tuned: each shape at each row bucket within the limits, with all its uses in a step.
  std::map<ProjectionShape, std::vector<Projection>> all(const BackendLimits& limits, const int32_t* slots) const;

  Projector::Scratch scratch() const {
    return {activations_.normed, activations_.gate_up, activations_.quantized, activations_.parts};
  }

  // Null, or without weights, for a tensor that the model lacks.
  const Bf16* weight(std::optional<uint64_t> offset) const {
    return offset ? reinterpret_cast<const Bf16*>(memory_.weights + *offset) : nullptr;
  }
  RmsNorm norm(std::optional<uint64_t> offset) const { return {weight(offset), architecture_.norm_epsilon}; }

 private:
  bool fuses_activation(int rows) const;
  Projection product(const WeightMatrix& matrix, Finish finish, int rows, const Bf16* input, void* output) const;
  Projection grouped(Projection projection) const;

  Architecture architecture_;
  ForwardPass pass_;
  BackendMemory memory_;
  Activations activations_;
  int sms_;
};

}  // namespace stoker::cuda
