#include "worker/api/request.h"

#include <algorithm>
#include <limits>

#include "base/json.h"
#include "kernels/common/sampling.h"
#include "worker/api/answer_grammar.h"
#include "worker/api/chat.h"
#include "worker/api/echo.h"
#include "worker/api/field.h"
#include "worker/api/json_text.h"
#include "worker/api/parameters.h"
#include "worker/api/prompts.h"
#include "worker/api/responses_input.h"
#include "worker/api/tokenize.h"

namespace stoker {
namespace {

// Each choice has its own copy of its prompt, in the journal and here, and an answer is kept until it ends. These
// bound the memory that one request can take.
constexpr int32_t kMaxChoices = 256;
constexpr int64_t kMaxPromptTokens = 1 << 22;
constexpr int64_t kMaxAnswerTokens = 1 << 20;  // each of the top log-probabilities counts as one more

constexpr int32_t kDefaultCompletionTokens = 16;

Field max_tokens_of(const Field& body) {
  if (body["max_output_tokens"]) return body["max_output_tokens"];
  return body[body["max_completion_tokens"] ? "max_completion_tokens" : "max_tokens"];
}

Endpoint endpoint_at(const std::string& path) {
  if (path == "/v1/chat/completions") return Endpoint::kChat;
  if (path == "/v1/completions") return Endpoint::kCompletion;
  if (path == "/v1/responses") return Endpoint::kResponses;
  fail_input("the engine does not serve {}", path);
}

Prompt read_conversation(const ServedModel& model, const RequestLimits& limits, const Field& body, Plan& plan) {
  const bool is_chat = plan.endpoint == Endpoint::kChat;
  const Field source = body[is_chat ? "messages" : "input"];
  const Conversation conversation =
      (is_chat ? read_chat : read_responses_input)(body, model.tool_format, limits.max_json_depth);
  if (!is_chat) plan.settings = responses_settings(body, plan);
  const MarkedText text = render_conversation(model, conversation, body, source, plan);
  return tokenize_prompt(model, text, /*add_special_tokens=*/false, source, limits.max_context);
}

std::vector<Prompt> read_completion(const ServedModel& model, const RequestLimits& limits, const Field& body,
                                    Plan& plan) {
  std::vector<Prompt> prompts = read_prompts(model, body["prompt"], limits.max_context, kMaxChoices);
  plan_answer(model, {.format = read_format(body["response_format"], Details::kNested)}, body, plan);
  if (!body["echo"].flag_or(false)) return prompts;
  for (const auto& [tokens, source] : prompts) {
    plan.echoes.push_back(source.is_text() ? source.text() : prompt_text(model.tokenizer, tokens));
  }
  plan.only_echoes = max_tokens_of(body).json() == 0;
  return prompts;
}

int32_t read_choices_per_prompt(const Field& body, const std::vector<Prompt>& prompts, const Plan& plan) {
  const int32_t n = body["n"].integer_or(1, 1, kMaxChoices);
  if (n * std::ssize(prompts) > kMaxChoices) {
    body["n"].refuse(
        formatted("times the prompts makes {} choices, and the limit is {}", n * prompts.size(), kMaxChoices));
  }
  int64_t tokens = 0;
  for (const Prompt& prompt : prompts) tokens += n * std::ssize(prompt.tokens);
  if (tokens > kMaxPromptTokens) {
    body[n > 1 ? "n" : "prompt"].refuse(
        formatted("makes {} prompt tokens over all choices, and the limit is {}", tokens, kMaxPromptTokens));
  }
  if (const int64_t scores = tokens * (1 + plan.sampling.top_logprobs);
      plan.scores_prompts() && scores > kMaxAnswerTokens) {
    body["echo"].refuse(formatted("asks for {} log-probabilities, and the limit is {}", scores, kMaxAnswerTokens));
  }
  return n;
}

struct AnswerRoom {
  int32_t max_context = 0;
  int32_t share_tokens = 0;  // one choice's share of kMaxAnswerTokens
  int32_t default_tokens = 0;
};

int32_t read_max_tokens(const Field& body, int32_t prompt_tokens, const AnswerRoom& room) {
  const Field field = max_tokens_of(body);
  const int32_t left = room.max_context - prompt_tokens;
  const int32_t wanted = field.integer_or(std::min({room.default_tokens, left, room.share_tokens}), 1,
                                          std::numeric_limits<int32_t>::max());
  if (wanted > left) {
    field.refuse(formatted("is {} and the prompt has {} tokens, but the context holds {}; ask for at most {}", wanted,
                           prompt_tokens, room.max_context, left),
                 "context_length_exceeded");
  }
  if (wanted > room.share_tokens) {
    field.refuse(formatted("is {}, but with this many choices and log-probabilities the limit is {}", wanted,
                           room.share_tokens));
  }
  return wanted;
}

// With a seed, a prompt gets the same answers alone as in a list.
uint64_t seed_of_choice(const Field& seed, uint64_t nonce, size_t prompt, int32_t choice) {
  return (seed ? seed.bits() : mix_bits(nonce + prompt)) + static_cast<uint64_t>(choice);
}

// Adds the choices to the plan, and returns what the supervisor needs of them.
std::vector<ParsedChoice> plan_choices(const Field& body, const std::vector<Prompt>& prompts, int32_t max_context,
                                       Plan& plan) {
  plan.choices_per_prompt = read_choices_per_prompt(body, prompts, plan);
  const int64_t shares = plan.choices_per_prompt * std::ssize(prompts) * (1 + plan.sampling.top_logprobs);
  const AnswerRoom room{
      .max_context = max_context,
      .share_tokens = static_cast<int32_t>(kMaxAnswerTokens / shares),
      .default_tokens = plan.endpoint == Endpoint::kCompletion ? kDefaultCompletionTokens : max_context,
  };
  std::vector<ParsedChoice> choices;
  for (size_t i = 0; i < prompts.size(); ++i) {
    const int32_t max_tokens =
        plan.only_echoes ? 1 : read_max_tokens(body, static_cast<int32_t>(prompts[i].tokens.size()), room);
    for (int32_t choice = 0; choice < plan.choices_per_prompt; ++choice) {
      plan.choices.push_back({seed_of_choice(body["seed"], plan.nonce, i, choice), max_tokens});
      choices.push_back({prompts[i].tokens, max_tokens});
    }
  }
  return choices;
}

std::string string_or_null(const std::string& text) { return text.empty() ? "null" : json_string(text); }

}  // namespace

Parsed parse_request(const ServedModel& model, const RequestLimits& limits, const Parse& request) {
  const Endpoint endpoint = endpoint_at(request.path);
  const Json document = parse_json(request.body, "the request's body", limits.max_json_depth);
  const Field body(document);

  Plan plan = read_parameters(model, endpoint, body);
  plan.nonce = request.nonce;
  plan.created = request.created;
  plan.model = request.model;

  const std::vector<Prompt> prompts = endpoint == Endpoint::kCompletion
                                          ? read_completion(model, limits, body, plan)
                                          : std::vector{read_conversation(model, limits, body, plan)};

  Parsed parsed{.request = request.request, .streamed = plan.streamed, .may_skip_prompts = !plan.scores_prompts()};
  parsed.choices = plan_choices(body, prompts, limits.max_context, plan);
  parsed.plan = encode_plan(plan);
  if (const Field salt = body["cache_salt"]) parsed.cache_salt = salt.text();
  return parsed;
}

FromEngine answer_parse(const ServedModel& model, const RequestLimits& limits, const Parse& request) try {
  if (request.path != "/tokenize" && request.path != "/detokenize") return parse_request(model, limits, request);
  const Json document = parse_json(request.body, "the request's body", limits.max_json_depth);
  const Field body(document);
  return Refused{request.request, 200,
                 request.path == "/tokenize" ? tokenize(model, limits, body) : detokenize(model, body)};
} catch (const std::exception& error) {
  return refusal(request.request, error);
}

Refused refusal(uint64_t request, const std::exception& error) {
  const auto* own = dynamic_cast<const Error*>(&error);
  const auto* named = dynamic_cast<const RequestError*>(&error);
  const bool bad_input = own != nullptr && own->kind() == Error::Kind::kBadInput;
  const std::string details = JsonObject()
                                  .add("message", json_string(error.what()))
                                  .add("type", json_string(bad_input ? "invalid_request_error" : "server_error"))
                                  .add("param", string_or_null(named != nullptr ? named->param() : ""))
                                  .add("code", string_or_null(named != nullptr ? named->code() : ""))
                                  .text();
  return {.request = request, .status = bad_input ? 400 : 500, .body = JsonObject().add("error", details).text()};
}

}  // namespace stoker
