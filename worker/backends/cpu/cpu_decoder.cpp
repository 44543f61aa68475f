#include "worker/backends/cpu/cpu_decoder.h"

#include <algorithm>
#include <utility>

#include "base/units.h"

namespace stoker {
namespace {

const Bf16* weights_at(const BackendMemory& memory, uint64_t offset) {
  return reinterpret_cast<const Bf16*>(memory.weights + offset);
}

}  // namespace

// The activations of a step, packed by its number of rows so that a small step touches few pages.
struct CpuDecoder::Buffers {
  Buffers(const Architecture& architecture, uint64_t rows, uintptr_t base) : end(base) {
    const auto take = [&](int width) {
      constexpr uint64_t kCacheLineBytes = 64;
      return reinterpret_cast<float*>(
          std::exchange(end, end + round_up(rows * width * sizeof(float), kCacheLineBytes)));
    };
    residual = take(architecture.hidden);
    branch = take(architecture.hidden);
    angles = take(architecture.head_dim);
    projected = take(std::max(architecture.qkv_size(), 2 * architecture.intermediate));
    mixed = take(std::max(architecture.q_size(), architecture.intermediate));
  }

  uintptr_t end;
  float* residual = nullptr;
  float* branch = nullptr;  // a branch's normalised input, and later its output
  float* angles = nullptr;
  float* projected = nullptr;  // by a branch's first matrix
  float* mixed = nullptr;      // what its second matrix takes
};

CpuDecoder::CpuDecoder(const Architecture& architecture, const BackendLimits& limits, cpu::Kernels& kernels)
    : architecture_(architecture),
      layout_(architecture),
      scratch_bytes_(scratch_bytes(architecture, limits)),
      kernels_(kernels) {}

uint64_t CpuDecoder::scratch_bytes(const Architecture& architecture, const BackendLimits& limits) {
  const uint64_t logits_bytes = sizeof(float) * architecture.vocab * limits.max_sequences;
  return std::max<uint64_t>(Buffers(architecture, limits.max_step_tokens, 0).end, logits_bytes);
}

std::byte* CpuDecoder::scratch() {
  if (scratch_.data() == nullptr) scratch_ = Mapping::anonymous(scratch_bytes_);
  return scratch_.data();
}

std::vector<float> CpuDecoder::forward(const BackendMemory& memory, std::span<const int32_t> tokens,
                                       std::span<const cpu::TokenPlace> places, std::span<const int> wanted_rows) {
  const int hidden = architecture_.hidden;
  const Buffers buffers(architecture_, tokens.size(), reinterpret_cast<uintptr_t>(scratch()));
  float* next_row = buffers.residual;
  for (const int64_t token : tokens) {
    const Bf16* embedding = weights_at(memory, layout_.embedding) + token * hidden;
    next_row = std::transform(embedding, embedding + hidden, next_row, to_float);
  }
  kernels_.rope_angles(places, architecture_.rope_frequencies, buffers.angles);

  for (int layer = 0; layer < architecture_.layers; ++layer) {
    add_attention(memory, layer, places, buffers);
    add_mlp(memory, layer, static_cast<int>(tokens.size()), buffers);
  }

  std::vector<float> states(wanted_rows.size() * hidden);
  for (size_t i = 0; i < wanted_rows.size(); ++i) {
    kernels_.rms_norm(buffers.residual + int64_t{wanted_rows[i]} * hidden, weights_at(memory, layout_.final_norm), 1,
                      hidden, architecture_.norm_epsilon, &states[i * hidden]);
  }
  return states;
}

void CpuDecoder::add_attention(const BackendMemory& memory, int layer, std::span<const cpu::TokenPlace> places,
                               const Buffers& buffers) {
  const WeightLayout::Layer& offsets = layout_.layers[layer];
  const auto rows = static_cast<int>(places.size());
  const int hidden = architecture_.hidden;
  const cpu::AttentionLayer attention{
      .kv = reinterpret_cast<Bf16*>(memory.kv),
      .layout = architecture_.kv_layout(),
      .layer = layer,
      .heads = architecture_.heads,
      .bias = architecture_.qkv_bias ? weights_at(memory, offsets.qkv_bias) : nullptr,
      .q_norm = architecture_.qk_norm ? weights_at(memory, offsets.q_norm) : nullptr,
      .k_norm = architecture_.qk_norm ? weights_at(memory, offsets.k_norm) : nullptr,
      .norm_epsilon = architecture_.norm_epsilon,
  };
  kernels_.rms_norm(buffers.residual, weights_at(memory, offsets.attention_norm), rows, hidden,
                    architecture_.norm_epsilon, buffers.branch);
  project(memory, buffers.branch, offsets.qkv, rows, buffers.projected);
  kernels_.rope_and_store(buffers.projected, buffers.angles, places, attention);
  kernels_.attention(buffers.projected, places, attention, buffers.mixed);
  project(memory, buffers.mixed, offsets.out, rows, buffers.branch);
  kernels_.add(buffers.branch, rows, hidden, buffers.residual);
}

void CpuDecoder::add_mlp(const BackendMemory& memory, int layer, int rows, const Buffers& buffers) {
  const WeightLayout::Layer& offsets = layout_.layers[layer];
  const int hidden = architecture_.hidden;
  const int intermediate = architecture_.intermediate;
  kernels_.rms_norm(buffers.residual, weights_at(memory, offsets.mlp_norm), rows, hidden, architecture_.norm_epsilon,
                    buffers.branch);
  project(memory, buffers.branch, offsets.gate_up, rows, buffers.projected);
  kernels_.swiglu(buffers.projected, rows, intermediate, buffers.mixed);
  project(memory, buffers.mixed, offsets.down, rows, buffers.branch);
  kernels_.add(buffers.branch, rows, hidden, buffers.residual);
}

void CpuDecoder::project(const BackendMemory& memory, float* input, const WeightLayout::Matrix& matrix, int rows,
                         float* output) {
  if (architecture_.fp8) {
    kernels_.matmul(input, matrix.as_fp8(memory.weights), rows, matrix.rows, matrix.width, output);
  } else {
    kernels_.matmul(input, weights_at(memory, matrix.values), rows, matrix.rows, matrix.width, output);
  }
}

std::span<const float> CpuDecoder::logits(const BackendMemory& memory, std::span<const float> states) {
  const size_t rows = states.size() / architecture_.hidden;
  const std::span result(reinterpret_cast<float*>(scratch()), rows * architecture_.vocab);
  kernels_.matmul(states.data(), weights_at(memory, layout_.lm_head), static_cast<int>(rows), architecture_.vocab,
                  architecture_.hidden, result.data());
  return result;
}

}  // namespace stoker
