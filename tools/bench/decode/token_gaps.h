#pragma once

#include <cstdint>
#include <vector>

#include "worker/engine/scheduler.h"

namespace stoker::bench {

// Streams that decode while long prompts arrive, each as soon as the one before it has its first token.
struct GapLoad {
  std::vector<std::vector<int32_t>> stream_pages;  // of each stream, enough for all that it will generate
  int stream_context = 0;                          // tokens that count as being in those pages already
  std::vector<int32_t> prompt_pages;
  int prompt_tokens = 0;
  int prompts = 0;
};

struct TokenGaps {
  double median_ms = 0;  // between two tokens of a stream
  double worst_ms = 0;
  double prompt_tokens_per_s = 0;
};

// The scheduler has no sequence before or after. Throws an Error if a stream runs out of pages.
TokenGaps measure_token_gaps(Scheduler& scheduler, const GapLoad& load);

}  // namespace stoker::bench
