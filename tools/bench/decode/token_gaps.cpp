#include "tools/bench/decode/token_gaps.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/clock.h"
#include "base/error.h"

namespace stoker::bench {
namespace {

enum Request : uint8_t { kStreams, kPrompts };  // each sequence is a choice of one of these

constexpr int32_t kEndless = std::numeric_limits<int32_t>::max() / 2;
constexpr int32_t kDistinctTokens = 251;

void start(Scheduler& scheduler, const Run& run, int length, int32_t max_tokens) {
  std::vector<TokenId> tokens(length);
  for (int i = 0; i < length; ++i) tokens[i] = (i + run.sequence.choice) % kDistinctTokens;
  const SamplingRule greedy;
  scheduler.run(run, {tokens, tokens.size(), {.max_tokens = max_tokens}, greedy});
}

// Returns once each stream has had a token.
void start_streams(Scheduler& scheduler, const GapLoad& load) {
  for (int32_t stream = 0; const std::vector<int32_t>& pages : load.stream_pages) {
    start(scheduler, {.sequence = {kStreams, stream++}, .computed = load.stream_context, .pages = pages},
          load.stream_context + 1, kEndless);
  }
  scheduler.submit();
  if (scheduler.collect().size() < load.stream_pages.size())
    fail_input("a step has too few tokens for all the streams");
}

}  // namespace

TokenGaps measure_token_gaps(Scheduler& scheduler, const GapLoad& load) {
  start_streams(scheduler, load);
  const Instant began = Clock::now();
  std::vector<Instant> last_tokens(load.stream_pages.size(), began);
  std::vector<double> gaps_ms;
  for (int32_t prompt = 0; prompt < load.prompts; ++prompt) {
    start(scheduler, {.sequence = {kPrompts, prompt}, .pages = load.prompt_pages}, load.prompt_tokens, 1);
    for (bool answered = false; !answered;) {
      if (!scheduler.submit()) fail("the prompt has run out of pages");
      const std::vector<StepResult> results = scheduler.collect();
      const Instant now = Clock::now();
      for (const auto& [sequence, computed, sample] : results) {
        if (sequence.request == kPrompts) {
          answered = sample.has_value();
        } else if (computed < std::ssize(load.stream_pages[sequence.choice]) * KvLayout::kPageTokens) {
          gaps_ms.push_back(to_ms(now - std::exchange(last_tokens[sequence.choice], now)));
        } else {
          fail("a stream has run out of pages, after {} tokens", computed);
        }
      }
    }
    scheduler.cancel({kPrompts, prompt});
  }
  const double elapsed_ms = ms_since(began);
  for (const Instant last : last_tokens) gaps_ms.push_back(ms_since(last));  // so that a stream that starves shows

  for (int32_t stream = 0; stream < std::ssize(last_tokens); ++stream) scheduler.cancel({kStreams, stream});
  while (scheduler.submit()) scheduler.collect();
  scheduler.take_released();
  std::ranges::sort(gaps_ms);
  return {gaps_ms[gaps_ms.size() / 2], gaps_ms.back(), 1000.0 * load.prompts * load.prompt_tokens / elapsed_ms};
}

}  // namespace stoker::bench
