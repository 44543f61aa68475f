#include "worker/backends/cuda/projections.h"

#include "kernels/cuda/gemm/large_job.h"
#include "kernels/cuda/support/sm_share.h"

namespace stoker::cuda {

Projections::Projections(const Architecture& architecture, const BackendMemory& memory, const Activations& activations)
    : architecture_(architecture),
      pass_(architecture),
      memory_(memory),
      activations_(activations),
      sms_(SmShare::current() != nullptr ? current_gpu().sm_count : 0) {}

Projection Projections::of(const ProjectQkv& operation, int rows, const int32_t* slots) const {
  Projection projection = product(operation.matrix, Finish::kRope, rows, activations_.hidden, activations_.qkv);
  projection.norm = norm(operation.norm);
  projection.rope = {.heads = architecture_.heads,
                     .layout = architecture_.kv_layout(),
                     .layer = operation.layer,
                     .cache = memory_.kv,
                     .slots = slots,
                     .rotations = activations_.rotations.at(operation.rope),
                     .bias = weight(operation.bias),
                     .q_norm = norm(operation.q_norm),
                     .k_norm = norm(operation.k_norm)};
  return projection;
}

Projection Projections::of(const ProjectGated& operation, int rows) const {
  const bool fused = fuses_activation(rows);
  Projection projection = product(operation.matrix, fused ? Finish::kSwiGlu : Finish::kStore, rows, activations_.hidden,
                                  fused ? activations_.activated : activations_.gate_up);
  projection.norm = norm(operation.norm);
  return projection;
}

Projection Projections::of(const AddProjection& operation, int rows) const {
  Projection projection =
      operation.output_norm
          ? product(operation.matrix, Finish::kStore, rows, activations_.attended, activations_.normed)
          : product(operation.matrix, Finish::kAdd, rows, activations_.attended, activations_.hidden);
  if (operation.input == AddProjection::Input::kAttended) return projection;
  projection.gated = architecture_.fp8 && !fuses_activation(rows);
  projection.activation = architecture_.activation;
  projection.input = projection.gated ? activations_.gate_up : activations_.activated;
  return projection;
}

std::array<Projection, 3> Projections::of(const MixExperts& operation, int rows) const {
  Projection router =
      product(operation.router, Finish::kStoreFloat, rows, activations_.hidden, activations_.routing.logits);
  Projection gate_up =
      grouped(product(operation.gate_up, Finish::kSwiGlu, rows, activations_.hidden, activations_.activated));
  Projection down =
      grouped(product(operation.down, Finish::kStore, rows, activations_.activated, activations_.of_experts));
  router.norm = gate_up.norm = norm(operation.norm);
  down.input_by_choice = true;
  return {router, gate_up, down};
}

Projection Projections::logits(int rows) const {
  Projection projection = product(pass_.lm_head, Finish::kStoreFloat, rows, activations_.hidden, activations_.logits);
  projection.norm = norm(pass_.final_norm);
  return projection;
}

std::map<ProjectionShape, std::vector<Projection>> Projections::all(const BackendLimits& limits,
                                                                    const int32_t* slots) const {
  std::map<ProjectionShape, std::vector<Projection>> uses;
  const auto add = [&](const Projection& projection) { uses[projection.shape].push_back(projection); };
  for (int rows = 1; rows <= max_padded_rows(limits); rows = row_bucket(rows + 1)) {
    for (const Operation& operation : pass_.operations) {
      if (const auto* qkv = std::get_if<ProjectQkv>(&operation)) add(of(*qkv, rows, slots));
      if (const auto* gated = std::get_if<ProjectGated>(&operation)) add(of(*gated, rows));
      if (const auto* added = std::get_if<AddProjection>(&operation)) add(of(*added, rows));
      if (const auto* experts = std::get_if<MixExperts>(&operation)) std::ranges::for_each(of(*experts, rows), add);
    }
    if (rows <= max_padded_sequences(limits)) add(logits(rows));
  }
  return uses;
}

// Our GEMMs have SwiGLU alone. In FP8 only the skinny and the large GEMM do it at no cost, so for the rows in between
// it is left to the kernel that quantises its result.
bool Projections::fuses_activation(int rows) const {
  constexpr int kFewRows = 8;
  return architecture_.activation == Activation::kSilu &&
         (!architecture_.fp8 || rows <= kFewRows || rows > large::kBlockRows);
}

Projection Projections::product(const WeightMatrix& matrix, Finish finish, int rows, const Bf16* input,
                                void* output) const {
  const bool fp8 = matrix.scales.has_value();
  return {.shape = {matrix.rows, matrix.width, finish, rows, fp8, sms_},
          .input = input,
          .weights = fp8 ? nullptr : weight(matrix.values),
          .output = output,
          .fp8_weights = matrix.as_fp8(memory_.weights)};
}

// From the product with all experts' rows.
Projection Projections::grouped(Projection projection) const {
  projection.routing = activations_.routing;
  projection.shape.experts = projection.routing.experts;
  projection.shape.per_token = projection.routing.per_token;
  projection.shape.columns /= projection.routing.experts;
  return projection;
}

}  // namespace stoker::cuda
