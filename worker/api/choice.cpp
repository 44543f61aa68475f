#include "worker/api/choice.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "worker/api/echo.h"
#include "worker/api/markers.h"

namespace stoker {

Choice::Choice(const Tokenizer& tokenizer, const Plan& plan, size_t index, std::span<const TokenId> prompt)
    : tokenizer_(tokenizer),
      plan_(plan),
      index_(index),
      prompt_tokens_(prompt.size()),
      tokens_(prompt.begin(), prompt.end()),
      detokenizer_(tokenizer, plan.endpoint == Endpoint::kCompletion ? Detokenizer::Start::kContinuation
                                                                     : Detokenizer::Start::kNewText),
      stop_filter_(plan.stop_strings),
      thinking_filter_(plan.thinking),
      scanner_(plan),
      characters_(count_code_points(echo())),
      unsent_{.part = {.content = std::string(echo())}} {}

std::string_view Choice::echo() const {
  return plan_.echoes.empty() ? std::string_view() : plan_.echoes[index_ / plan_.choices_per_prompt];
}

void Choice::score_prompt(std::vector<TokenRecord> records) {
  if (records.size() + 1 != prompt_tokens_)
    fail("{} of a prompt's {} tokens were scored", records.size(), prompt_tokens_);
  const std::vector<size_t> offsets = token_offsets(tokenizer_, prompt(), echo());
  unsent_.scores.push_back({.token = tokens_[0], .has_record = false});
  for (size_t i = 1; i < prompt_tokens_; ++i)
    unsent_.scores.push_back({tokens_[i], std::move(records[i - 1]), offsets[i]});
}

void Choice::push(TokenId token, TokenRecord record) {
  if (plan_.only_echoes) {
    finish_reason_ = FinishReason::kLength;
    return;
  }
  tokens_.push_back(token);
  unsent_.tokens.push_back(token);
  if (plan_.returns_logprobs) unsent_.scores.push_back({token, std::move(record), characters_});

  const bool at_eos = std::ranges::find(plan_.eos_tokens, token) != plan_.eos_tokens.end();
  const bool was_thinking = thinking_filter_.is_thinking();
  const std::string_view bytes = tokenizer_.token_bytes(token);
  const bool is_tag = (plan_.thinking != Thinking::kNever && is_thinking_tag(bytes)) ||
                      (plan_.tool_format != ToolFormat::kNone && is_call_tag(bytes));
  // A grammar allows a special token only where it spells what is due.
  if (!at_eos) pass_on(detokenizer_.push(token, /*spells_special=*/is_tag || !plan_.grammar.empty()));
  if (was_thinking || thinking_filter_.is_thinking()) ++thinking_tokens_;
  if (at_eos || stopped() || std::cmp_greater_equal(answer_tokens(), plan_.choices[index_].max_tokens)) finish(at_eos);
}

// Keeps the buffers, as a stream does this for every token.
void Choice::mark_sent() {
  has_sent_ = true;
  unsent_.part.thoughts.clear();
  unsent_.part.content.clear();
  unsent_.part.calls.clear();
  unsent_.tokens.clear();
  unsent_.scores.clear();
}

void Choice::pass_on(const std::string& text) {
  characters_ += count_code_points(text);
  split(stop_filter_.push(text));
}

// Thoughts go first, so that a call which the model only considers is no call.
void Choice::split(const std::string& text) {
  scanner_.push(thinking_filter_.push(text, unsent_.part.thoughts), unsent_.part);
}

void Choice::finish(bool at_eos) {
  pass_on(detokenizer_.flush());
  const bool cut_short = !at_eos && !stopped();
  split(stop_filter_.flush());
  scanner_.push(thinking_filter_.flush(unsent_.part.thoughts), unsent_.part);
  scanner_.flush(unsent_.part);
  if (cut_short) {
    finish_reason_ = FinishReason::kLength;
  } else {
    finish_reason_ = scanner_.calls() > 0 ? FinishReason::kToolCalls : FinishReason::kStop;
  }
}

bool Choice::stopped() const { return stop_filter_.stopped() || scanner_.is_full(); }

}  // namespace stoker
