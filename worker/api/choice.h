#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <tuple>
#include <vector>

#include "worker/api/plan.h"
#include "worker/api/stop_strings.h"
#include "worker/api/thinking.h"
#include "worker/api/tool_calls.h"
#include "worker/text/detokenizer.h"

namespace stoker {

enum class FinishReason : uint8_t { kNone, kStop, kLength, kToolCalls };

// What the journal keeps beside a token, if the request asks for log-probabilities.
struct TokenRecord {
  float logprob = 0;
  std::vector<TokenId> top_tokens;  // likeliest first
  std::vector<float> top_logprobs;
  static auto fields(auto& m) { return std::tie(m.logprob, m.top_tokens, m.top_logprobs); }
};

struct ScoredToken {
  TokenId token = 0;
  TokenRecord record;
  size_t text_offset = 0;  // how many characters came before it
  bool has_record = true;  // nothing predicts the first token of a prompt
};

// What a choice has produced and the client has not been sent.
struct Unsent {
  AnswerPart part;
  std::vector<TokenId> tokens;
  std::vector<ScoredToken> scores;  // if the request asks for log-probabilities
};

// One choice of a request: turns its tokens into thoughts, content and tool calls, and decides where it ends. Its state
// depends on nothing but the plan and the tokens. The tokenizer and the plan must outlive it.
class Choice {
 public:
  Choice(const Tokenizer& tokenizer, const Plan& plan, size_t index, std::span<const TokenId> prompt);

  // Before the first push(), if the plan scores prompts: a record for each prompt token but the first.
  void score_prompt(std::vector<TokenRecord> records);
  // Not after the choice has finished.
  void push(TokenId token, TokenRecord record);

  const Unsent& unsent() const { return unsent_; }
  void mark_sent();

  size_t index() const { return index_; }
  std::span<const TokenId> tokens() const { return tokens_; }  // the prompt, then the answer
  std::span<const TokenId> prompt() const { return tokens().first(prompt_tokens_); }
  size_t answer_tokens() const { return tokens_.size() - prompt_tokens_; }
  size_t thinking_tokens() const { return thinking_tokens_; }
  bool has_sent() const { return has_sent_; }
  FinishReason finish_reason() const { return finish_reason_; }
  bool finished() const { return finish_reason_ != FinishReason::kNone; }

 private:
  void pass_on(const std::string& text);
  void split(const std::string& text);
  std::string_view echo() const;
  void finish(bool at_eos);
  bool stopped() const;

  const Tokenizer& tokenizer_;
  const Plan& plan_;
  size_t index_;
  size_t prompt_tokens_;
  std::vector<TokenId> tokens_;
  Detokenizer detokenizer_;
  StopFilter stop_filter_;
  ThinkingFilter thinking_filter_;
  ToolCallScanner scanner_;
  size_t thinking_tokens_ = 0;
  bool has_sent_ = false;
  size_t characters_ = 0;
  Unsent unsent_;
  FinishReason finish_reason_ = FinishReason::kNone;
};

}  // namespace stoker
