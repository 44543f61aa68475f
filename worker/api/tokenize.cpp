#include "worker/api/tokenize.h"

#include <algorithm>

#include "worker/api/chat.h"
#include "worker/api/echo.h"
#include "worker/api/json_text.h"
#include "worker/api/prompts.h"
#include "worker/api/shapes.h"

namespace stoker {
namespace {

// Clients count tokens to find out what fits, so the context is no limit here.
constexpr size_t kMaxCountedTokens = 1 << 21;

MarkedText render_for_counting(const ServedModel& model, const RequestLimits& limits, const Field& body) {
  Conversation chat = read_chat(body, model.tool_format, limits.max_json_depth);
  chat.adds_generation_prompt = body["add_generation_prompt"].flag_or(true);
  Plan unused;
  return render_conversation(model, chat, body, body["messages"], unused);
}

}  // namespace

std::string tokenize(const ServedModel& model, const RequestLimits& limits, const Field& body) {
  body.allow_members({"model", "prompt", "messages", "tools", "chat_template_kwargs", "add_generation_prompt",
                      "add_special_tokens", "return_token_strs"});
  const bool is_chat = static_cast<bool>(body["messages"]);
  if (is_chat && body["prompt"]) body["prompt"].refuse("cannot be given together with 'messages'");
  const MarkedText text = is_chat ? render_for_counting(model, limits, body) : MarkedText(body["prompt"].text());
  const auto tokens = model.tokenizer.encode(text, body["add_special_tokens"].flag_or(!is_chat), kMaxCountedTokens);
  if (!tokens)
    body[is_chat ? "messages" : "prompt"].refuse(formatted("has more tokens than the limit of {}", kMaxCountedTokens));

  JsonObject answer;
  answer.add("count", tokens->size()).add("max_model_len", limits.max_context).add("tokens", json_ids(*tokens));
  if (body["return_token_strs"].flag_or(false)) {
    answer.add("token_strs",
               json_array(*tokens, [&model](TokenId token) { return json_token(model.tokenizer, token); }));
  }
  return answer.text();
}

std::string detokenize(const ServedModel& model, const Field& body) {
  body.allow_members({"model", "tokens"});
  const Field tokens = body["tokens"];
  if (!tokens.is_list() || tokens.size() > kMaxCountedTokens)
    tokens.refuse(formatted("must be a list of at most {} token ids", kMaxCountedTokens));
  const int32_t vocab = std::max(model.vocab, model.tokenizer.vocabulary_size());
  return JsonObject().add("prompt", json_string(prompt_text(model.tokenizer, read_token_ids(tokens, vocab)))).text();
}

}  // namespace stoker
