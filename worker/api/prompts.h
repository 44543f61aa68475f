#pragma once

#include <cstdint>
#include <vector>

#include "worker/api/field.h"
#include "worker/api/served_model.h"

// Every failure here is a RequestError.

namespace stoker {

// It is not empty, has only tokens that the model has, and leaves room in the context for an answer.
struct Prompt {
  std::vector<TokenId> tokens;
  Field source;
};

Prompt tokenize_prompt(const ServedModel& model, const MarkedText& text, bool add_special_tokens, const Field& source,
                       int32_t max_context);

// The `prompt` of a completion: a string, a list of token ids, or a list of at most `most` of either.
std::vector<Prompt> read_prompts(const ServedModel& model, const Field& field, int32_t max_context, size_t most);

std::vector<TokenId> read_token_ids(const Field& list, int32_t vocab);

}  // namespace stoker
