#include "worker/model/forward_pass.h"

#include <cmath>
#include <string>
#include <string_view>

#include "base/format.h"

namespace stoker {
namespace {

// Adds one layer's operations, and the tensors that they read.
class LayerBuilder {
 public:
  LayerBuilder(const Architecture& model, int layer, ForwardPass& pass) : model_(model), layer_(layer), pass_(pass) {}

  void add_attention() {
    const bool sliding = model_.sliding_layers.contains(layer_);
    const auto qkv = [&](std::string_view kind) {
      return Parts{{name("self_attn.q_proj", kind), model_.q_size()},
                   {name("self_attn.k_proj", kind), model_.kv_size()},
                   {name("self_attn.v_proj", kind), model_.kv_size()}};
    };
    ProjectQkv project{.layer = layer_,
                       .norm = norm("input_layernorm"),
                       .matrix = matrix(qkv("weight"), model_.hidden),
                       .rope = sliding && model_.ropes.size() > 1 ? 1 : 0};
    if (model_.qkv_bias) project.bias = pass_.layout.add_vector(qkv("bias"));
    if (model_.qk_norm) {
      project.q_norm = pass_.layout.add_norm(name("self_attn.q_norm"), model_.head_dim);
      project.k_norm = pass_.layout.add_norm(name("self_attn.k_norm"), model_.head_dim);
    }
    pass_.operations.emplace_back(project);
    pass_.operations.emplace_back(Attend{layer_, sliding ? model_.window : kNoWindow});
    add_projection(AddProjection::Input::kAttended, "self_attn.o_proj", model_.q_size(), "post_attention_layernorm");
  }

  void add_mlp() {
    const Parts parts{{name("mlp.gate_proj"), model_.intermediate}, {name("mlp.up_proj"), model_.intermediate}};
    pass_.operations.emplace_back(ProjectGated{mlp_norm(), matrix(parts, model_.hidden)});
    add_projection(AddProjection::Input::kGated, "mlp.down_proj", model_.intermediate, "post_feedforward_layernorm");
  }

  void add_experts() {
    const Experts& experts = model_.experts;
    Parts gate_up;
    Parts down;
    for (int expert = 0; expert < experts.count; ++expert) {
      const auto part = [&](std::string_view module) { return name(formatted("mlp.experts.{}.{}", expert, module)); };
      gate_up.push_back({part("gate_proj"), experts.intermediate});
      gate_up.push_back({part("up_proj"), experts.intermediate});
      down.push_back({part("down_proj"), model_.hidden});
    }
    pass_.operations.emplace_back(
        MixExperts{.norm = mlp_norm(),
                   .router = pass_.layout.add_matrix({{name("mlp.gate"), experts.count}}, model_.hidden, /*fp8=*/false),
                   .gate_up = matrix(gate_up, model_.hidden),
                   .down = matrix(down, experts.intermediate)});
  }

 private:
  using Parts = std::vector<WeightLayout::Part>;

  std::string name(std::string_view module, std::string_view kind = "weight") const {
    return formatted("model.layers.{}.{}.{}", layer_, module, kind);
  }

  uint64_t norm(std::string_view module) { return pass_.layout.add_norm(name(module), model_.hidden); }
  uint64_t mlp_norm() { return norm(model_.output_norms ? "pre_feedforward_layernorm" : "post_attention_layernorm"); }
  WeightMatrix matrix(const Parts& parts, int width) { return pass_.layout.add_matrix(parts, width, model_.fp8); }

  void add_projection(AddProjection::Input input, std::string_view module, int width, std::string_view output_norm) {
    AddProjection add{input, matrix({{name(module), model_.hidden}}, width)};
    if (model_.output_norms) add.output_norm = norm(output_norm);
    pass_.operations.emplace_back(add);
  }

  const Architecture& model_;
  int layer_;
  ForwardPass& pass_;
};

}  // namespace

ForwardPass::ForwardPass(const Architecture& architecture) {
  const auto table = [&](const char* name) {
    return layout.add_matrix({{name, architecture.vocab}}, architecture.hidden, /*fp8=*/false);
  };
  embedding = table(kEmbeddingTensor);
  for (int layer = 0; layer < architecture.layers; ++layer) {
    LayerBuilder builder(architecture, layer, *this);
    builder.add_attention();
    architecture.experts.layers.contains(layer) ? builder.add_experts() : builder.add_mlp();
  }
  final_norm = layout.add_norm("model.norm.weight", architecture.hidden);
  lm_head = architecture.tied_embeddings ? embedding : table(kLmHeadTensor);
}

uint64_t decode_weight_bytes(const Architecture& architecture, int sequences) {
  const ForwardPass pass(architecture);
  const Experts& experts = architecture.experts;
  uint64_t unread = architecture.tied_embeddings ? 0 : pass.embedding.value_bytes();
  for (const Operation& operation : pass.operations) {
    const auto* mixture = std::get_if<MixExperts>(&operation);
    if (mixture == nullptr) continue;
    const double idle = std::pow(1 - 1.0 * experts.per_token / experts.count, sequences);
    unread +=
        static_cast<uint64_t>(idle * static_cast<double>(mixture->gate_up.value_bytes() + mixture->down.value_bytes()));
  }
  return pass.layout.total_bytes - unread;
}

}  // namespace stoker
