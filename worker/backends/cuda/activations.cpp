#include "worker/backends/cuda/activations.h"

#include "base/units.h"
#include "kernels/cuda/attention/key_split.h"
#include "kernels/cuda/gemm/large_gemm.h"
#include "worker/backends/cuda/carver.h"

namespace stoker::cuda {
namespace {

Routing carve_routing(Carver& carver, const Experts& experts, int max_rows) {
  const size_t rows = max_rows;
  const int stride = output_stride({.columns = experts.count, .finish = Finish::kStoreFloat});
  return {.experts = experts.count,
          .per_token = experts.per_token,
          .normalized = experts.normalized,
          .max_rows = max_rows,
          .logits = carver.take<float>(rows * stride),
          .logits_stride = stride,
          .choices = carver.take<ExpertShare>(rows * experts.per_token),
          .counts = carver.take<int32_t>(experts.count),
          .members = carver.take<int32_t>(rows * experts.count)};
}

}  // namespace

Activations::Activations(std::byte* block, const Architecture& architecture, const BackendLimits& limits)
    : logits_stride(output_stride({.columns = architecture.vocab, .finish = Finish::kStoreFloat})) {
  const size_t rows = max_padded_rows(limits);
  const size_t sequences = max_padded_sequences(limits);
  Carver common(block, 256);
  hidden = common.take<Bf16>(rows * architecture.hidden);
  selected = common.take<Bf16>(sequences * architecture.hidden);
  normed = common.take<Bf16>(rows * architecture.hidden);
  parts = common.take<Bf16>(kLargePartValues);
  for (size_t rope = 0; rope < architecture.ropes.size(); ++rope) {
    rotations.at(rope) = common.take<float2>(rows * architecture.head_dim / 2);
  }
  masks = common.take<uint32_t>(sequences * mask_words(architecture.vocab));
  const Experts& experts = architecture.experts;
  if (experts.count > 0) routing = carve_routing(common, experts, max_padded_rows(limits));

  // What a token needs between an MLP's two projections.
  const int dense_width = architecture.has_dense_mlp() ? architecture.intermediate : 0;
  const int experts_width = experts.per_token * experts.intermediate;
  if (architecture.fp8) {
    const int widest = std::max({architecture.hidden, architecture.q_size(), dense_width, experts_width});
    quantized = {common.take<Fp8>(rows * widest), common.take<float>(rows * std::max(experts.per_token, 1))};
  }

  Carver attention = common;
  qkv = attention.take<Bf16>(rows * architecture.qkv_size());
  attended = attention.take<Bf16>(rows * architecture.q_size());
  split_workspace = attention.take<std::byte>(attention::kSplitWorkspaceBytes);
  if (architecture.fp8_kv) {
    // The longest sequence, or all of a step's prompts if they are new and of about equal length.
    widened_pages = static_cast<int32_t>(
        divide_up(std::max(limits.max_context, 4 * limits.max_step_tokens), KvLayout::kPageTokens));
    widened = attention.take<Bf16>(widened_pages * architecture.kv_layout().widened().page_elements());
  }

  Carver mlp = common;
  gate_up = of_experts =
      mlp.take<Bf16>(rows * std::max({2 * dense_width, 2 * experts_width, experts.per_token * architecture.hidden}));
  activated = mlp.take<Bf16>(rows * std::max(dense_width, experts_width));

  Carver head = common;
  logits = head.take<float>(sequences * logits_stride);

  bytes = std::max({attention.used_bytes(), mlp.used_bytes(), head.used_bytes()});
}

}  // namespace stoker::cuda
