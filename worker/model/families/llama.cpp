#include "worker/model/families/families.h"
#include "worker/model/families/parts.h"
#include "worker/model/families/rope.h"

namespace stoker::families {

Architecture llama(const JsonNode& config) {
  Architecture model = read_decoder(config, {.max_positions = 2048});
  refuse_biases(config);
  add_only_rope(config, model);
  // With a window, transformers would read a prompt without it and then generate with it.
  if (const JsonNode window = config["sliding_window"]; window && !config["layer_types"]) {
    window.refuse("a llama model has no sliding window; use the model_type mistral");
  }
  read_sliding_layers(config, kNoWindow, {}, model);
  return model;
}

}  // namespace stoker::families
