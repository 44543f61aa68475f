#include "worker/backends/cpu/cpu_decoder.h"

#include <algorithm>
#include <utility>

#include "base/units.h"

namespace stoker {
namespace {

// Null for a tensor that the model lacks.
const Bf16* weights_at(const BackendMemory& memory, std::optional<uint64_t> offset) {
  return offset ? reinterpret_cast<const Bf16*>(memory.weights + *offset) : nullptr;
}

}  // namespace

// The activations of a step, packed by its number of rows so that a small step touches few pages.
struct CpuDecoder::Buffers {
  Buffers(const Architecture& model, uint64_t rows, uintptr_t base) : end(base) {
    const auto take = [&](size_t width) {
      constexpr uint64_t kCacheLineBytes = 64;
      return reinterpret_cast<float*>(
          std::exchange(end, end + round_up(rows * width * sizeof(float), kCacheLineBytes)));
    };
    const int intermediate = std::max(model.has_dense_mlp() ? model.intermediate : 0, model.experts.intermediate);
    residual = take(model.hidden);
    branch = take(model.hidden);
    angles = take(model.ropes.size() * model.head_dim);
    projected = take(std::max({model.qkv_size(), 2 * intermediate, model.experts.count}));
    mixed = take(std::max(model.q_size(), intermediate));
    of_expert = take(model.experts.count > 0 ? model.hidden : 0);
  }

  uintptr_t end;
  float* residual = nullptr;
  float* branch = nullptr;     // a branch's normalised input, and later its output
  float* angles = nullptr;     // [ropes][rows][head_dim]
  float* projected = nullptr;  // by a branch's first matrix
  float* mixed = nullptr;      // what its second matrix takes
  float* of_expert = nullptr;  // the rows of `branch` that go to one expert, and later its output
};

// One step's rows on their way through the operations.
class CpuDecoder::Step {
 public:
  Step(CpuDecoder& decoder, const BackendMemory& memory, std::span<const cpu::TokenPlace> places)
      : model_(decoder.architecture_),
        kernels_(decoder.kernels_),
        memory_(memory),
        places_(places),
        rows_(static_cast<int>(places.size())),
        buffers_(model_, rows_, reinterpret_cast<uintptr_t>(decoder.scratch())) {}

  void embed(const WeightMatrix& table, std::span<const int32_t> tokens) {
    for (float* next_row = buffers_.residual; const int64_t token : tokens) {
      const Bf16* row = weights_at(memory_, table.values) + token * model_.hidden;
      next_row = std::transform(row, row + model_.hidden, next_row,
                                [&](Bf16 value) { return to_float(value) * model_.embedding_scale; });
    }
    for (int index = 0; const Rope& rope : model_.ropes) {
      kernels_.rope_angles(places_, rope.frequencies, rope.scale, angles(index++));
    }
  }

  void operator()(const ProjectQkv& operation) {
    normalize(buffers_.residual, operation.norm);
    project(buffers_.branch, operation.matrix, rows_, buffers_.projected);
    cpu::AttentionLayer layer = attention_layer(operation.layer);
    layer.bias = weights_at(memory_, operation.bias);
    layer.q_norm = weights_at(memory_, operation.q_norm);
    layer.k_norm = weights_at(memory_, operation.k_norm);
    kernels_.rope_and_store(buffers_.projected, angles(operation.rope), places_, layer);
  }

  void operator()(const Attend& operation) {
    cpu::AttentionLayer layer = attention_layer(operation.layer);
    layer.window = operation.window;
    kernels_.attention(buffers_.projected, places_, layer, buffers_.mixed);
  }

  void operator()(const ProjectGated& operation) {
    normalize(buffers_.residual, operation.norm);
    project_gated(buffers_.branch, operation.matrix, rows_);
  }

  void operator()(const AddProjection& operation) {
    project(buffers_.mixed, operation.matrix, rows_, buffers_.branch);
    if (operation.output_norm) normalize(buffers_.branch, *operation.output_norm);
    kernels_.add(buffers_.branch, rows_, model_.hidden, buffers_.residual);
  }

  // The experts take turns, so a row's sum has the same order in any batch.
  void operator()(const MixExperts& operation) {
    const int hidden = model_.hidden;
    const int gate_up_rows = 2 * model_.experts.intermediate;
    normalize(buffers_.residual, operation.norm);
    const std::vector<std::vector<Member>> groups = route(operation.router);
    for (int expert = 0; expert < model_.experts.count; ++expert) {
      const std::vector<Member>& members = groups[expert];
      if (members.empty()) continue;
      for (float* to = buffers_.of_expert; const Member& member : members) {
        to = std::copy_n(buffers_.branch + member.row * hidden, hidden, to);
      }
      const auto count = static_cast<int>(members.size());
      project_gated(buffers_.of_expert, operation.gate_up.slice(expert * gate_up_rows, gate_up_rows), count);
      project(buffers_.mixed, operation.down.slice(expert * hidden, hidden), count, buffers_.of_expert);
      for (const float* from = buffers_.of_expert; const auto [row, share] : members) {
        for (float& sum : std::span(buffers_.residual + row * hidden, hidden)) sum += share * *from++;
      }
    }
  }

  std::vector<float> final_states(uint64_t norm, std::span<const int> rows) {
    const int64_t hidden = model_.hidden;
    std::vector<float> states(rows.size() * hidden);
    for (size_t i = 0; i < rows.size(); ++i) {
      kernels_.rms_norm(buffers_.residual + rows[i] * hidden, weights_at(memory_, norm), 1, model_.hidden,
                        model_.norm_epsilon, &states[i * hidden]);
    }
    return states;
  }

 private:
  // A row that goes to an expert.
  struct Member {
    int64_t row = 0;
    float share = 0;
  };

  float* angles(int64_t rope) const { return buffers_.angles + rope * rows_ * model_.head_dim; }

  cpu::AttentionLayer attention_layer(int layer) const {
    return {.kv = memory_.kv,
            .layout = model_.kv_layout(),
            .layer = layer,
            .heads = model_.heads,
            .norm_epsilon = model_.norm_epsilon};
  }

  // Into `branch`.
  void normalize(const float* input, uint64_t norm) {
    kernels_.rms_norm(input, weights_at(memory_, norm), rows_, model_.hidden, model_.norm_epsilon, buffers_.branch);
  }

  // In FP8 it overwrites the input.
  void project(float* input, const WeightMatrix& matrix, int rows, float* output) {
    if (matrix.scales) {
      kernels_.matmul(input, matrix.as_fp8(memory_.weights), rows, matrix.rows, matrix.width, output);
    } else {
      kernels_.matmul(input, weights_at(memory_, matrix.values), rows, matrix.rows, matrix.width, output);
    }
  }

  // Into `mixed`.
  void project_gated(float* input, const WeightMatrix& matrix, int rows) {
    project(input, matrix, rows, buffers_.projected);
    kernels_.apply_gate(buffers_.projected, rows, matrix.rows / 2, model_.activation, buffers_.mixed);
  }

  // The rows of `branch` that go to each expert.
  std::vector<std::vector<Member>> route(const WeightMatrix& router) {
    project(buffers_.branch, router, rows_, buffers_.projected);
    std::vector<std::vector<Member>> groups(router.rows);
    std::vector<ExpertShare> chosen(model_.experts.per_token);
    for (int64_t row = 0; row < rows_; ++row) {
      cpu::choose_experts({buffers_.projected + row * router.rows, groups.size()}, model_.experts.normalized, chosen);
      for (const auto [expert, share] : chosen) groups[expert].push_back({row, share});
    }
    return groups;
  }

  const Architecture& model_;
  cpu::Kernels& kernels_;
  const BackendMemory& memory_;
  std::span<const cpu::TokenPlace> places_;
  int rows_;
  Buffers buffers_;
};

CpuDecoder::CpuDecoder(const Architecture& architecture, const BackendLimits& limits, cpu::Kernels& kernels)
    : architecture_(architecture),
      pass_(architecture),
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
  Step step(*this, memory, places);
  step.embed(pass_.embedding, tokens);
  for (const Operation& operation : pass_.operations) std::visit(step, operation);
  return step.final_states(pass_.final_norm, wanted_rows);
}

std::span<const float> CpuDecoder::logits(const BackendMemory& memory, std::span<const float> states) {
  const size_t rows = states.size() / architecture_.hidden;
  const std::span result(reinterpret_cast<float*>(scratch()), rows * architecture_.vocab);
  kernels_.matmul(states.data(), weights_at(memory, pass_.lm_head.values), static_cast<int>(rows), architecture_.vocab,
                  architecture_.hidden, result.data());
  return result;
}

}  // namespace stoker
