#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ipc/engine_protocol.h"
#include "kernels/common/sampling.h"
#include "worker/api/choice.h"
#include "worker/api/plan.h"
#include "worker/api/responses_output.h"
#include "worker/api/shapes.h"

namespace stoker {

// Writes the body of one response as its tokens arrive. The bytes depend only on the plan and the journal, so a
// writer that opens a journal goes on exactly as the one that wrote it would have. For one thread; the tokenizer must
// outlive it.
class ResponseWriter {
 public:
  struct Written {
    std::string record;  // for the journal, beside the token
    std::string bytes;   // for the client; often none
  };

  // Replays the journal, without writing its bytes again.
  ResponseWriter(const Tokenizer& tokenizer, const Open& request);
  ResponseWriter(const ResponseWriter&) = delete;  // the choices refer to the plan
  ResponseWriter& operator=(const ResponseWriter&) = delete;

  void set_cached_tokens(size_t choice, int32_t tokens) { cached_tokens_.at(choice) = tokens; }

  // Adds the next token of a choice that has not finished. If the plan scores prompts, the first comes with the scores
  // of each prompt token but the first.
  Written add(size_t choice, const Sample& sample, std::span<const Sample> prompt_scores = {});

  const Plan& plan() const { return plan_; }
  const std::vector<Choice>& choices() const { return choices_; }
  bool finished() const;

 private:
  void replay(const ChoiceJournal& journal);
  std::string take_news(Choice& choice, bool formats);
  std::string chunk(const Choice& choice) const;
  std::string ending() const;
  Usage usage() const;

  const Tokenizer& tokenizer_;
  Plan plan_;
  std::vector<Choice> choices_;
  std::vector<int32_t> cached_tokens_;
  std::optional<ResponsesOutput> items_;  // for /v1/responses
};

}  // namespace stoker
