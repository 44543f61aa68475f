#pragma once

#include "base/json_node.h"
#include "worker/model/architecture.h"

namespace stoker::families {

// Where config.json has the settings of one RoPE.
struct RopeKeys {
  JsonNode settings;  // an object with the type and what it needs; missing for plain RoPE
  JsonNode theta;     // used if the settings have none
  double default_theta = 10000;
  JsonNode first_context;  // used in place of the settings' original_max_position_embeddings
};

// Adds a RoPE to the model, whose sizes have been read. YaRN also raises its longest context to what it was made for.
void add_rope(const JsonNode& config, const RopeKeys& keys, Architecture& model);

// add_rope() for a family with one for all layers, in the spelling of transformers 4 or 5.
void add_only_rope(const JsonNode& config, Architecture& model);

}  // namespace stoker::families
