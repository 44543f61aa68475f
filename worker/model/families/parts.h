#pragma once

#include <functional>
#include <string>

#include "base/json_node.h"
#include "worker/model/architecture.h"

// The keys of config.json that several families share.

namespace stoker::families {

// Far above any real model, and low enough that no size computed from them overflows.
inline constexpr int kMaxWidth = 1 << 22;
inline constexpr int kMaxCount = 1 << 10;
inline constexpr int kMaxPositions = kNoWindow;

// A whole number from 1 to `max`. A `fallback` of 0 means that the key is required.
int positive(const JsonNode& node, int max, int fallback = 0);

// A flag for which null means false, even if a missing key means true.
bool flag_unless_null(const JsonNode& object, const std::string& key, bool if_missing);

// Completes `model`, which has the family's defaults, with the sizes, the activation and the tying of the embeddings.
// A size without a default is required, but for the KV heads and the head size, which follow from the others.
Architecture read_decoder(const JsonNode& config, Architecture model, const std::string& activation_key = "hidden_act");

// For a family whose config could ask for biases that no operation has.
void refuse_biases(const JsonNode& config);

// `sliding_window`: 4,096 if it is missing, and kNoWindow if it is null.
int read_window(const JsonNode& config);

// Sets the window and the layers that have it: those of `layer_types`, or without that key, those that `slides` picks.
void read_sliding_layers(const JsonNode& config, int window, const std::function<bool(int layer)>& slides,
                         Architecture& model);

// The window of Qwen models, which name one even when they do not use it.
int read_qwen_window(const JsonNode& config);
// That window, for the layers from `max_window_layers` on.
void read_qwen_sliding_layers(const JsonNode& config, Architecture& model);

}  // namespace stoker::families
