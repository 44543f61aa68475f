#include "worker/model/families/families.h"
#include "worker/model/families/parts.h"
#include "worker/model/families/rope.h"

namespace stoker::families {

// One with layer_types is what transformers calls ministral.
Architecture mistral(const JsonNode& config) {
  Architecture model = read_decoder(config, {.kv_heads = 8, .max_positions = 131072});
  add_only_rope(config, model);
  read_sliding_layers(config, read_window(config), [](int /*layer*/) { return true; }, model);
  return model;
}

}  // namespace stoker::families
