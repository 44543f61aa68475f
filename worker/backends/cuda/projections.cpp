#include "worker/backends/cuda/projections.h"

#include "kernels/cuda/support/sm_share.h"

namespace stoker::cuda {

Projections::Projections(const Architecture& architecture, const BackendMemory& memory, const Activations& activations)
    : architecture_(architecture),
      layout_(architecture),
      memory_(memory),
      activations_(activations),
      sms_(SmShare::current() != nullptr ? current_gpu().sm_count : 0) {}

Projection Projections::get(Part part, int layer, int rows, const int32_t* slots) const {
  const WeightLayout::Layer& offsets = layout_.layers[layer];
  const bool late_swiglu = architecture_.fp8 && rows > kEarlySwiGluRows;
  Bf16* within_mlp = late_swiglu ? activations_.gate_up : activations_.activated;
  Projection projection;
  switch (part) {
    case kQkv:
      projection = product(offsets.qkv, Finish::kRope, rows, activations_.hidden, activations_.qkv);
      projection.norm = norm(offsets.attention_norm);
      projection.rope = rope(layer, slots);
      return projection;
    case kOut:
      return product(offsets.out, Finish::kAdd, rows, activations_.attended, activations_.hidden);
    case kGateUp:
      projection = product(offsets.gate_up, late_swiglu ? Finish::kStore : Finish::kSwiGlu, rows, activations_.hidden,
                           within_mlp);
      projection.norm = norm(offsets.mlp_norm);
      return projection;
    case kDown:
      projection = product(offsets.down, Finish::kAdd, rows, within_mlp, activations_.hidden);
      projection.gated = late_swiglu;
      return projection;
    case kLogits:
      break;
  }
  return {.shape = {architecture_.vocab, architecture_.hidden, Finish::kStoreFloat, rows, false, sms_},
          .input = activations_.hidden,
          .norm = norm(layout_.final_norm),
          .weights = weight(layout_.lm_head),
          .output = activations_.logits};
}

std::vector<std::vector<Projection>> Projections::all(const BackendLimits& limits, const int32_t* slots) const {
  std::vector<std::vector<Projection>> groups;
  for (const Part part : {kQkv, kOut, kGateUp, kDown, kLogits}) {
    const int max_rows = part == kLogits ? max_padded_sequences(limits) : max_padded_rows(limits);
    for (int rows = 1; rows <= max_rows; rows = row_bucket(rows + 1)) {
      std::vector<Projection>& group = groups.emplace_back(part == kLogits ? 1 : architecture_.layers);
      for (int layer = 0; Projection& projection : group) projection = get(part, layer++, rows, slots);
    }
  }
  return groups;
}

RopeStore Projections::rope(int layer, const int32_t* slots) const {
  const WeightLayout::Layer& offsets = layout_.layers[layer];
  return {.heads = architecture_.heads,
          .layout = architecture_.kv_layout(),
          .layer = layer,
          .cache = reinterpret_cast<Bf16*>(memory_.kv),
          .slots = slots,
          .rotations = activations_.rotations,
          .bias = architecture_.qkv_bias ? weight(offsets.qkv_bias) : nullptr,
          .q_norm = architecture_.qk_norm ? norm(offsets.q_norm) : RmsNorm{},
          .k_norm = architecture_.qk_norm ? norm(offsets.k_norm) : RmsNorm{}};
}

Projection Projections::product(const WeightLayout::Matrix& matrix, Finish finish, int rows, const Bf16* input,
                                Bf16* output) const {
  const bool fp8 = architecture_.fp8;
  return {.shape = {matrix.rows, matrix.width, finish, rows, fp8, sms_},
          .input = input,
          .weights = fp8 ? nullptr : weight(matrix.values),
          .output = output,
          .fp8_weights = fp8 ? matrix.as_fp8(memory_.weights) : Fp8Matrix{}};
}

}  // namespace stoker::cuda
