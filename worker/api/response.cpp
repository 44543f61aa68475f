#include "worker/api/response.h"

#include <algorithm>
#include <span>

#include "ipc/wire.h"

namespace stoker {
namespace {

TokenRecord record_of(const Sample& sample) {
  TokenRecord record{.logprob = sample.chosen.logprob};
  for (const TokenLogprob& top : std::span(sample.top).first(static_cast<size_t>(sample.top_count))) {
    record.top_tokens.push_back(top.token);
    record.top_logprobs.push_back(top.logprob);
  }
  return record;
}

std::string event(const std::string& data) { return "data: " + data + "\n\n"; }

}  // namespace

ResponseWriter::ResponseWriter(const Tokenizer& tokenizer, const Open& request)
    : tokenizer_(tokenizer), plan_(decode_plan(request.plan)) {
  if (request.choices.size() != plan_.choices.size()) {
    fail("request {} has {} choices, and its journal {}", request.request, plan_.choices.size(),
         request.choices.size());
  }
  if (plan_.endpoint == Endpoint::kResponses) items_.emplace(plan_);
  choices_.reserve(request.choices.size());
  for (const ChoiceJournal& journal : request.choices) replay(journal);
}

void ResponseWriter::replay(const ChoiceJournal& journal) {
  const std::span tokens(journal.tokens);
  const auto prompt_tokens = static_cast<size_t>(journal.prompt_tokens);
  if (prompt_tokens > tokens.size()) fail("a journal is shorter than its prompt");
  Choice& choice = choices_.emplace_back(tokenizer_, plan_, choices_.size(), tokens.first(prompt_tokens));
  cached_tokens_.push_back(journal.cached_tokens);

  Frame records{.payload = journal.records};
  wire::Reader reader(records);
  if (plan_.scores_prompts() && tokens.size() > prompt_tokens) {
    std::vector<TokenRecord> of_prompt;
    reader.get(of_prompt);
    choice.score_prompt(std::move(of_prompt));
  }
  for (const TokenId token : tokens.subspan(prompt_tokens)) {
    TokenRecord record;
    if (plan_.returns_logprobs) reader.get(record);
    choice.push(token, std::move(record));
    take_news(choice, /*formats=*/false);
  }
}

ResponseWriter::Written ResponseWriter::add(size_t choice, const Sample& sample,
                                            std::span<const Sample> prompt_scores) {
  Choice& growing = choices_.at(choice);
  Frame journalled;
  if (plan_.scores_prompts() && growing.answer_tokens() == 0) {
    std::vector<TokenRecord> of_prompt;
    std::ranges::transform(prompt_scores, std::back_inserter(of_prompt), record_of);
    wire::Writer(journalled).put(of_prompt);
    growing.score_prompt(std::move(of_prompt));
  }
  TokenRecord record;
  if (plan_.returns_logprobs) {
    record = record_of(sample);
    wire::Writer(journalled).put(record);
  }
  Written written{.record = std::move(journalled.payload)};

  growing.push(sample.chosen.token, std::move(record));
  written.bytes = take_news(growing, /*formats=*/true);
  if (!items_ && growing.finished() && finished()) written.bytes += ending();
  return written;
}

// The bytes that a choice's latest token gives at once. A replay spares itself the formatting where no state depends on
// it.
std::string ResponseWriter::take_news(Choice& choice, bool formats) {
  if (!items_ && !plan_.streamed) return {};
  std::string bytes = items_ ? items_->add(choice, usage()) : formats ? chunk(choice) : "";
  choice.mark_sent();
  return bytes;
}

bool ResponseWriter::finished() const { return std::ranges::all_of(choices_, &Choice::finished); }

std::string ResponseWriter::chunk(const Choice& choice) const {
  const bool has_news = !choice.has_sent() || choice.finished() || !choice.unsent().part.empty() ||
                        plan_.returns_logprobs || plan_.returns_token_ids;
  return has_news ? event(format_response(tokenizer_, plan_, {&choice, 1}, std::nullopt)) : "";
}

std::string ResponseWriter::ending() const {
  if (!plan_.streamed) return format_response(tokenizer_, plan_, choices_, usage());
  return (plan_.streams_usage ? event(format_response(tokenizer_, plan_, {}, usage())) : "") + event("[DONE]");
}

// A prompt counts once, however many choices it has.
Usage ResponseWriter::usage() const {
  Usage usage;
  for (const Choice& choice : choices_) {
    usage.completion_tokens += static_cast<int64_t>(choice.answer_tokens());
    if (choice.index() % static_cast<size_t>(plan_.choices_per_prompt) != 0) continue;
    usage.prompt_tokens += std::ssize(choice.prompt());
    usage.cached_tokens += cached_tokens_[choice.index()];
  }
  return usage;
}

}  // namespace stoker
