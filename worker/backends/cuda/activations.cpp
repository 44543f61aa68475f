#include "worker/backends/cuda/activations.h"

#include "kernels/cuda/attention/key_split.h"
#include "worker/backends/cuda/carver.h"

namespace stoker::cuda {

Activations::Activations(std::byte* block, const Architecture& architecture, const BackendLimits& limits)
    : logits_stride(output_stride({.columns = architecture.vocab, .finish = Finish::kStoreFloat})) {
  const size_t rows = max_padded_rows(limits);
  const size_t sequences = max_padded_sequences(limits);
  Carver common(block, 256);
  hidden = common.take<Bf16>(rows * architecture.hidden);
  selected = common.take<Bf16>(sequences * architecture.hidden);
  normed = common.take<Bf16>(rows * architecture.hidden);
  rotations = common.take<float2>(rows * architecture.head_dim / 2);
  masks = common.take<uint32_t>(sequences * mask_words(architecture.vocab));
  if (architecture.fp8) {
    const int widest = std::max({architecture.hidden, architecture.q_size(), architecture.intermediate});
    quantized = {common.take<Fp8>(rows * widest), common.take<float>(rows)};
  }

  Carver attention = common;
  qkv = attention.take<Bf16>(rows * architecture.qkv_size());
  attended = attention.take<Bf16>(rows * architecture.q_size());
  split_workspace = attention.take<std::byte>(attention::kSplitWorkspaceBytes);

  Carver mlp = common;
  gate_up = mlp.take<Bf16>(rows * 2 * architecture.intermediate);
  activated = mlp.take<Bf16>((architecture.fp8 ? kEarlySwiGluRows : rows) * architecture.intermediate);

  Carver head = common;
  logits = head.take<float>(sequences * logits_stride);

  bytes = std::max({attention.used_bytes(), mlp.used_bytes(), head.used_bytes()});
}

}  // namespace stoker::cuda
