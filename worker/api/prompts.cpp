#include "worker/api/prompts.h"

#include <algorithm>
#include <string>

namespace stoker {
namespace {

[[noreturn]] void refuse_length(const Field& source, const std::string& tokens, int32_t max_context) {
  source.refuse(formatted("has {} tokens, but the context holds {}, the answer included", tokens, max_context),
                "context_length_exceeded");
}

void check_prompt_length(const Field& source, size_t tokens, int32_t max_context) {
  if (tokens == 0) source.refuse("must not be empty");
  if (tokens >= static_cast<size_t>(max_context)) refuse_length(source, std::to_string(tokens), max_context);
}

bool is_prompt(const Field& field) { return field.is_text() || field.is_list(); }

Prompt read_prompt(const ServedModel& model, const Field& source, int32_t max_context) {
  if (!is_prompt(source)) source.refuse("must be a string or a list of token ids", "invalid_type");
  if (source.is_text())
    return tokenize_prompt(model, MarkedText(source.text()), /*add_special_tokens=*/true, source, max_context);
  check_prompt_length(source, source.size(), max_context);
  return {read_token_ids(source, model.vocab), source};
}

}  // namespace

// Counting goes on past the context, so that a client whose prompt is somewhat too long learns by how much.
Prompt tokenize_prompt(const ServedModel& model, const MarkedText& text, bool add_special_tokens, const Field& source,
                       int32_t max_context) {
  const size_t most_tokens = 2 * static_cast<size_t>(max_context);
  std::optional<std::vector<TokenId>> tokens = model.tokenizer.encode(text, add_special_tokens, most_tokens);
  if (!tokens) refuse_length(source, formatted("over {}", most_tokens), max_context);
  check_prompt_length(source, tokens->size(), max_context);
  const TokenId highest = std::ranges::max(*tokens);
  if (highest >= model.vocab)
    source.refuse(formatted("holds the token {}, and the model has only {}", highest, model.vocab));
  return {std::move(*tokens), source};
}

std::vector<Prompt> read_prompts(const ServedModel& model, const Field& field, int32_t max_context, size_t most) {
  if (!field.is_list() || !is_prompt(field.item(0))) return {read_prompt(model, field, max_context)};
  if (field.size() > most) field.refuse(formatted("has {} prompts, and the limit is {}", field.size(), most));
  std::vector<Prompt> prompts;
  prompts.reserve(field.size());
  for (size_t i = 0; i < field.size(); ++i) prompts.push_back(read_prompt(model, field.item(i), max_context));
  return prompts;
}

std::vector<TokenId> read_token_ids(const Field& list, int32_t vocab) {
  std::vector<TokenId> tokens(list.size());
  for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = static_cast<TokenId>(list.item(i).integer(0, vocab - 1));
  return tokens;
}

}  // namespace stoker
