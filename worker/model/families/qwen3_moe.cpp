#include <algorithm>

#include "worker/model/families/families.h"
#include "worker/model/families/parts.h"
#include "worker/model/families/rope.h"

namespace stoker::families {
namespace {

Experts read_experts(const JsonNode& config, int layers) {
  constexpr int kMaxExpertWidth = 1 << 16;
  const JsonNode count = config["num_experts"];
  const JsonNode local_count = config["num_local_experts"];
  Experts experts{.count = positive(count.or_else(local_count), kMaxExperts, 128)};
  if (positive(local_count, kMaxExperts, experts.count) != experts.count) local_count.refuse("num_experts differs");
  const int most = std::min(experts.count, kMaxExpertsPerToken);
  experts.per_token = positive(config["num_experts_per_tok"], most, most >= 8 ? 8 : 0);
  experts.intermediate = positive(config["moe_intermediate_size"], kMaxExpertWidth, 768);
  experts.normalized = config["norm_topk_prob"].flag();
  const int step = positive(config["decoder_sparse_step"], kMaxCount, 1);
  for (int layer = step - 1; layer < layers; layer += step) experts.layers.insert(layer);
  for (const JsonNode& dense : config["mlp_only_layers"].elements_if_any()) {
    experts.layers.erase(static_cast<int>(dense.integer(0, kMaxCount)));
  }
  return experts.layers.empty() ? Experts{} : experts;
}

}  // namespace

Architecture qwen3_moe(const JsonNode& config) {
  Architecture model = read_decoder(config, {.kv_heads = 4, .max_positions = 32768, .qk_norm = true});
  if (model.activation != Activation::kSilu) config["hidden_act"].refuse("experts have only the activation silu");
  refuse_biases(config);
  add_only_rope(config, model);
  read_sliding_layers(config, read_qwen_window(config), [](int /*layer*/) { return true; }, model);
  if (model.window != kNoWindow && std::ssize(model.sliding_layers) < model.layers) {
    config["layer_types"].refuse("in this family every layer has the sliding window or none has");
  }
  model.experts = read_experts(config, model.layers);
  return model;
}

}  // namespace stoker::families
