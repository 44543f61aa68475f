#pragma once

#include "base/json_node.h"
#include "worker/model/architecture.h"

// Each reads a family's config.json as transformers does, or throws a bad-input Error that names the key.

namespace stoker::families {

Architecture llama(const JsonNode& config);
Architecture mistral(const JsonNode& config);
Architecture qwen2(const JsonNode& config);
Architecture qwen3(const JsonNode& config);
Architecture qwen3_moe(const JsonNode& config);
Architecture gemma3_text(const JsonNode& config);
// The language model of one that also reads images.
Architecture gemma3(const JsonNode& config);

}  // namespace stoker::families
