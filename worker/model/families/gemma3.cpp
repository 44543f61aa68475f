#include <cmath>

#include "kernels/common/bf16.h"
#include "worker/model/families/families.h"
#include "worker/model/families/parts.h"
#include "worker/model/families/rope.h"

namespace stoker::families {
namespace {

// The layers without a window have the first, which alone rope_scaling applies to.
void add_both_ropes(const JsonNode& config, Architecture& model) {
  const JsonNode scaling = config["rope_scaling"];
  const JsonNode by_layer = config["rope_parameters"];
  if (scaling && by_layer) scaling.refuse("rope_parameters is given too; keep one of them");
  if (scaling["type"] && !scaling["rope_type"]) scaling["type"].refuse("this family calls that key rope_type");
  if (by_layer["rope_type"] || by_layer["rope_theta"] || by_layer["type"]) {
    by_layer.refuse("this family has settings for full_attention and for sliding_attention");
  }
  for (const RopeKeys& keys : {RopeKeys{scaling.or_else(by_layer["full_attention"]), config["rope_theta"], 1e6},
                               RopeKeys{by_layer["sliding_attention"], config["rope_local_base_freq"], 1e4}}) {
    if (const JsonNode truncate = keys.settings["truncate"]) truncate.refuse("this family does not have that key");
    add_rope(config, keys, model);
  }
}

}  // namespace

Architecture gemma3_text(const JsonNode& config) {
  Architecture model = read_decoder(config,
                                    {.vocab = 262208,
                                     .hidden = 2304,
                                     .intermediate = 9216,
                                     .layers = 26,
                                     .heads = 8,
                                     .kv_heads = 4,
                                     .head_dim = 256,
                                     .max_positions = 131072,
                                     .qk_norm = true,
                                     .tied_embeddings = true,
                                     .activation = Activation::kGeluTanh,
                                     .output_norms = true,
                                     .norms_lack_one = true},
                                    "hidden_activation");
  refuse_biases(config);
  for (const char* key : {"attn_logit_softcapping", "final_logit_softcapping"}) {
    if (config[key]) config[key].refuse("soft caps are not supported");
  }
  if (const JsonNode both_ways = config["use_bidirectional_attention"]; both_ways.flag()) {
    both_ways.refuse("only causal attention is supported");
  }
  // Rounded, as it is wherever the model runs in bf16.
  model.embedding_scale = to_float(to_bf16(std::sqrt(static_cast<float>(model.hidden))));
  const int period = positive(config["sliding_window_pattern"], kMaxCount, 6);
  read_sliding_layers(
      config, positive(config["sliding_window"], kMaxPositions, 4096),
      [&](int layer) { return (layer + 1) % period != 0; }, model);

  // The scores are divided by the root of this number, and not by that of the head's size.
  const JsonNode given = config["query_pre_attn_scalar"];
  const double divisor = given ? given.number(1, kMaxWidth) : 256;
  add_both_ropes(config, model);
  for (Rope& rope : model.ropes) rope.scale *= static_cast<float>(std::pow(model.head_dim / divisor, 0.25));
  return model;
}

Architecture gemma3(const JsonNode& config) {
  Architecture model = gemma3_text(config["text_config"]);
  model.tied_embeddings = flag_unless_null(config, "tie_word_embeddings", true);
  return model;
}

}  // namespace stoker::families
