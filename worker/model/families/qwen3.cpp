#include "worker/model/families/families.h"
#include "worker/model/families/parts.h"
#include "worker/model/families/rope.h"

namespace stoker::families {

Architecture qwen3(const JsonNode& config) {
  Architecture model = read_decoder(config, {.head_dim = 128, .max_positions = 32768, .qk_norm = true});
  refuse_biases(config);
  add_only_rope(config, model);
  read_qwen_sliding_layers(config, model);
  return model;
}

}  // namespace stoker::families
