#pragma once

#include <string>
#include <string_view>

#include "ipc/engine_protocol.h"
#include "worker/api/plan.h"
#include "worker/api/request.h"

// A model without weights for tests of the API. Its tokens below 256 are the bytes, so a test can spell any answer.

namespace stoker::byte_model {

inline constexpr TokenId kEos = 256;  // <|end|>
inline constexpr TokenId kOpeningTag = 257;
inline constexpr TokenId kClosingTag = 258;
inline constexpr TokenId kAb = 259;  // "ab"
inline constexpr int32_t kVocab = 288;

inline constexpr const char* kChat = "/v1/chat/completions";
inline constexpr const char* kCompletion = "/v1/completions";
inline constexpr const char* kResponses = "/v1/responses";
inline constexpr RequestLimits kLimits{.max_context = 512, .max_json_depth = 16};

// `tools` is how its chat template writes calls.
ServedModel make(ToolFormat tools = ToolFormat::kTagged, GenerationDefaults generation = {});
ServedModel with_template(const std::string& source, GenerationDefaults generation = {});

Parsed parse(const ServedModel& model, const char* path, std::string_view body, const RequestLimits& limits = kLimits);

// The journal of a request that has no tokens yet.
Open open(const Parsed& parsed);

}  // namespace stoker::byte_model
