#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "worker/api/choice.h"

namespace stoker {

struct Usage {
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t completion_tokens = 0;
};

std::string json_ids(std::span<const TokenId> tokens);
std::string json_token(const Tokenizer& tokenizer, TokenId token);
std::string json_call_id(const Plan& plan, size_t choice, const ToolCall& call);

// The JSON of a whole response, or of one chunk if the plan is streamed, with what these choices have not yet sent.
std::string format_response(const Tokenizer& tokenizer, const Plan& plan, std::span<const Choice> choices,
                            const std::optional<Usage>& usage);

}  // namespace stoker
