#include "worker/api/shapes.h"

#include <algorithm>
#include <ranges>

#include "base/format.h"
#include "kernels/common/sampling.h"
#include "worker/api/json_text.h"
#include "worker/text/utf8.h"

namespace stoker {
namespace {

// JSON has no infinity. OpenAI gives this for a token that cannot occur.
constexpr float kLeastLogprob = -9999;

std::string json_logprob(float logprob) { return formatted("{}", std::max(kLeastLogprob, logprob)); }

auto ranks_of(const TokenRecord& record) { return std::views::iota(size_t{0}, record.top_tokens.size()); }

JsonObject chat_logprob(const Tokenizer& tokenizer, TokenId token, float logprob) {
  const auto write_byte = [](char byte) { return std::to_string(static_cast<uint8_t>(byte)); };
  JsonObject entry;
  entry.add("token", json_token(tokenizer, token))
      .add("logprob", json_logprob(logprob))
      .add("bytes", json_array(tokenizer.token_bytes(token), write_byte));
  return entry;
}

std::string chat_logprobs(const Tokenizer& tokenizer, const std::vector<ScoredToken>& scores) {
  const auto write_score = [&tokenizer](const ScoredToken& score) {
    const TokenRecord& record = score.record;
    const auto write_rank = [&](size_t rank) {
      return chat_logprob(tokenizer, record.top_tokens[rank], record.top_logprobs[rank]).text();
    };
    return chat_logprob(tokenizer, score.token, record.logprob)
        .add("top_logprobs", json_array(ranks_of(record), write_rank))
        .text();
  };
  return JsonObject().add("content", json_array(scores, write_score)).text();
}

// The likeliest tokens and, if it is not among them, the chosen one.
std::string completion_top_logprobs(const Tokenizer& tokenizer, const ScoredToken& score) {
  if (!score.has_record) return "null";
  const TokenRecord& record = score.record;
  std::vector<TokenLogprob> entries;
  for (const size_t rank : ranks_of(record)) entries.push_back({record.top_tokens[rank], record.top_logprobs[rank]});
  if (std::ranges::count(record.top_tokens, score.token) == 0) entries.push_back({score.token, record.logprob});
  const auto write_member = [&tokenizer](const TokenLogprob& entry) {
    return json_token(tokenizer, entry.token) + ':' + json_logprob(entry.logprob);
  };
  return '{' + json_items(entries, write_member) + '}';
}

std::string completion_logprobs(const Tokenizer& tokenizer, const std::vector<ScoredToken>& scores) {
  const auto column = [&scores](const auto& write) { return json_array(scores, write); };
  return JsonObject()
      .add("tokens", column([&](const ScoredToken& score) { return json_token(tokenizer, score.token); }))
      .add("token_logprobs", column([](const ScoredToken& score) {
             return score.has_record ? json_logprob(score.record.logprob) : "null";
           }))
      .add("top_logprobs", column([&](const ScoredToken& score) { return completion_top_logprobs(tokenizer, score); }))
      .add("text_offset", column([](const ScoredToken& score) { return std::to_string(score.text_offset); }))
      .text();
}

std::string tool_call(const Plan& plan, size_t choice, const ToolCall& call) {
  JsonObject result;
  if (plan.streamed) result.add("index", call.index);
  return result.add("id", json_call_id(plan, choice, call))
      .add("type", R"("function")")
      .add("function",
           JsonObject().add("name", json_string(call.name)).add("arguments", json_string(call.arguments)).text())
      .text();
}

// A whole message, or a stream's delta.
std::string chat_message(const Plan& plan, const Choice& choice) {
  const AnswerPart& part = choice.unsent().part;
  const auto write_call = [&](const ToolCall& call) { return tool_call(plan, choice.index(), call); };
  JsonObject message;
  if (!choice.has_sent()) message.add("role", R"("assistant")");
  message.add("content", part.content.empty() && !part.calls.empty() ? "null" : json_string(part.content));
  if (!part.thoughts.empty()) message.add("reasoning_content", json_string(part.thoughts));
  if (!part.calls.empty()) message.add("tool_calls", json_array(part.calls, write_call));
  return message.text();
}

std::string_view finish_reason(FinishReason reason) {
  switch (reason) {
    case FinishReason::kStop:
      return R"("stop")";
    case FinishReason::kLength:
      return R"("length")";
    case FinishReason::kToolCalls:
      return R"("tool_calls")";
    case FinishReason::kNone:
      break;
  }
  return "null";
}

std::string format_choice(const Tokenizer& tokenizer, const Plan& plan, const Choice& choice) {
  const bool chat = plan.endpoint == Endpoint::kChat;
  const Unsent& unsent = choice.unsent();
  const auto format_logprobs = chat ? chat_logprobs : completion_logprobs;
  JsonObject result;
  result.add("index", choice.index());
  if (chat) {
    result.add(plan.streamed ? "delta" : "message", chat_message(plan, choice));
  } else {
    result.add("text", json_string(unsent.part.content));
  }
  result.add("logprobs", plan.returns_logprobs ? format_logprobs(tokenizer, unsent.scores) : "null");
  result.add("finish_reason", finish_reason(choice.finish_reason()));
  if (plan.returns_token_ids) {
    result.add("token_ids", json_ids(unsent.tokens));
    if (!chat && !choice.has_sent()) result.add("prompt_token_ids", json_ids(choice.prompt()));
  }
  return result.text();
}

std::string format_usage(const Usage& usage) {
  return JsonObject()
      .add("prompt_tokens", usage.prompt_tokens)
      .add("completion_tokens", usage.completion_tokens)
      .add("total_tokens", usage.prompt_tokens + usage.completion_tokens)
      .add("prompt_tokens_details", JsonObject().add("cached_tokens", usage.cached_tokens).text())
      .text();
}

std::string_view object_name(const Plan& plan) {
  if (plan.endpoint == Endpoint::kCompletion) return R"("text_completion")";
  return plan.streamed ? R"("chat.completion.chunk")" : R"("chat.completion")";
}

}  // namespace

std::string json_ids(std::span<const TokenId> tokens) {
  return json_array(tokens, [](TokenId token) { return std::to_string(token); });
}

// A token that is part of a character is spelled out in bytes, as OpenAI does, so that such tokens stay distinct.
std::string json_token(const Tokenizer& tokenizer, TokenId token) {
  const std::string_view bytes = tokenizer.token_bytes(token);
  if (is_utf8(bytes)) return json_string(bytes);
  std::string spelled = "bytes:";
  for (const char byte : bytes) spelled += formatted("\\x{:02x}", static_cast<uint8_t>(byte));
  return json_string(spelled);
}

std::string json_call_id(const Plan& plan, size_t choice, const ToolCall& call) {
  return formatted(R"("call_{:016x}")", mix_bits(mix_bits(plan.nonce + choice) + call.index));
}

std::string format_response(const Tokenizer& tokenizer, const Plan& plan, std::span<const Choice> choices,
                            const std::optional<Usage>& usage) {
  const bool chat = plan.endpoint == Endpoint::kChat;
  const auto write_choice = [&](const Choice& choice) { return format_choice(tokenizer, plan, choice); };
  JsonObject response;
  response.add("id", formatted(R"("{}-{:016x}")", chat ? "chatcmpl" : "cmpl", plan.nonce))
      .add("object", object_name(plan))
      .add("created", plan.created)
      .add("model", json_string(plan.model))
      .add("choices", json_array(choices, write_choice));
  if (usage || plan.streams_usage) response.add("usage", usage ? format_usage(*usage) : "null");
  if (chat && plan.returns_token_ids && !choices.empty() && !choices.front().has_sent()) {
    response.add("prompt_token_ids", json_ids(choices.front().prompt()));
  }
  return response.text();
}

}  // namespace stoker
