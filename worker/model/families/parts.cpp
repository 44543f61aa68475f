#include "worker/model/families/parts.h"

#include <algorithm>

#include "base/format.h"

namespace stoker::families {
namespace {

bool is_null(const JsonNode& object, const std::string& key) {
  return !object[key] && object &&
         std::ranges::any_of(object.members(), [&](const auto& member) { return member.first == key; });
}

Activation read_activation(const JsonNode& name) {
  if (name.text() == "silu" || name.text() == "swish") return Activation::kSilu;
  if (name.text() == "gelu_pytorch_tanh" || name.text() == "gelu_new") return Activation::kGeluTanh;
  name.refuse("only the activations silu and gelu_pytorch_tanh are supported");
}

// transformers obeys these in any family.
void refuse_other_attention(const JsonNode& config) {
  if (const JsonNode causal = config["is_causal"]; !causal.flag(true)) {
    causal.refuse("only causal attention is supported");
  }
  if (const JsonNode chunk = config["attention_chunk_size"]) chunk.refuse("attention in chunks is not supported");
  if (const JsonNode shared = config["num_kv_shared_layers"]; shared && shared.integer(0, kMaxCount) > 0) {
    shared.refuse("layers that share keys and values are not supported");
  }
  if (const JsonNode layers = config["per_layer_config"]; layers && !layers.members().empty()) {
    layers.refuse("settings by layer are not supported");
  }
}

}  // namespace

int positive(const JsonNode& node, int max, int fallback) {
  return node || fallback == 0 ? static_cast<int>(node.integer(1, max)) : fallback;
}

bool flag_unless_null(const JsonNode& object, const std::string& key, bool if_missing) {
  return object[key].flag(if_missing && !is_null(object, key));
}

Architecture read_decoder(const JsonNode& config, Architecture model, const std::string& activation_key) {
  refuse_other_attention(config);
  model.vocab = positive(config["vocab_size"], kMaxWidth, model.vocab);
  model.hidden = positive(config["hidden_size"], kMaxWidth, model.hidden);
  model.intermediate = positive(config["intermediate_size"], kMaxWidth, model.intermediate);
  model.layers = positive(config["num_hidden_layers"], kMaxCount, model.layers);
  model.heads = positive(config["num_attention_heads"], kMaxCount, model.heads);
  if (model.kv_heads == 0 || is_null(config, "num_key_value_heads")) model.kv_heads = model.heads;
  model.kv_heads = positive(config["num_key_value_heads"], kMaxCount, model.kv_heads);
  if (model.heads % model.kv_heads != 0) {
    config["num_key_value_heads"].refuse(formatted("it must divide the {} attention heads", model.heads));
  }
  if (model.head_dim == 0) model.head_dim = model.hidden / model.heads;
  if (config["head_dim"]) model.head_dim = positive(config["head_dim"], kMaxCount);
  if (model.head_dim == 0 || model.head_dim > kMaxCount || model.head_dim % 2 != 0) {
    config["head_dim"]
        .or_else(config["hidden_size"])
        .refuse(formatted("a head's size must be even, from 2 to {}", kMaxCount));
  }
  model.max_positions = positive(config["max_position_embeddings"], kMaxPositions, model.max_positions);
  const JsonNode epsilon = config["rms_norm_eps"];
  model.norm_epsilon = epsilon ? static_cast<float>(epsilon.number(0, 1)) : 1e-6F;
  model.tied_embeddings = flag_unless_null(config, "tie_word_embeddings", model.tied_embeddings);
  if (const JsonNode name = config[activation_key]) model.activation = read_activation(name);
  return model;
}

void refuse_biases(const JsonNode& config) {
  if (const JsonNode bias = config["mlp_bias"]; bias.flag()) bias.refuse("a bias in the MLP is not supported");
  if (const JsonNode bias = config["attention_bias"]; bias.flag()) {
    bias.refuse("a bias on the attention's output is not supported");
  }
}

int read_window(const JsonNode& config) {
  return is_null(config, "sliding_window") ? kNoWindow : positive(config["sliding_window"], kMaxPositions, 4096);
}

void read_sliding_layers(const JsonNode& config, int window, const std::function<bool(int layer)>& slides,
                         Architecture& model) {
  model.window = window;
  const JsonNode listed = config["layer_types"];
  const std::vector<JsonNode> types = listed.elements_if_any();
  if (listed && std::ssize(types) != model.layers) listed.refuse(formatted("it must name {} layers", model.layers));
  for (int layer = 0; layer < model.layers; ++layer) {
    if (!listed) {
      if (window != kNoWindow && slides(layer)) model.sliding_layers.insert(layer);
    } else if (types[layer].text() == "sliding_attention") {
      if (window == kNoWindow) types[layer].refuse("the model has no sliding window in use");
      model.sliding_layers.insert(layer);
    } else if (types[layer].text() != "full_attention") {
      types[layer].refuse("only full_attention and sliding_attention are supported");
    }
  }
}

int read_qwen_window(const JsonNode& config) {
  return config["use_sliding_window"].flag() ? read_window(config) : kNoWindow;
}

void read_qwen_sliding_layers(const JsonNode& config, Architecture& model) {
  const auto slides = [first = config["max_window_layers"]](int layer) {
    return layer >= (first ? first.integer(0, kMaxCount) : 28);
  };
  read_sliding_layers(config, read_qwen_window(config), slides, model);
}

}  // namespace stoker::families
