#include "worker/model/families/families.h"
#include "worker/model/families/parts.h"
#include "worker/model/families/rope.h"

namespace stoker::families {

Architecture qwen2(const JsonNode& config) {
  Architecture model = read_decoder(config, {.max_positions = 32768, .qkv_bias = true});
  add_only_rope(config, model);
  read_qwen_sliding_layers(config, model);
  return model;
}

}  // namespace stoker::families
