#include "worker/backends/check_step.h"

#include <algorithm>

#include "base/error.h"

namespace stoker {

void check_step(std::span<const BatchEntry> batch, const Architecture& architecture, const BackendLimits& limits,
                int32_t max_pages, int previous_samples) {
  const auto below = [](int limit) { return [limit](int32_t index) { return index >= 0 && index < limit; }; };
  int64_t tokens = 0;
  for (const BatchEntry& entry : batch) {
    const int64_t end = int64_t{entry.position} + entry.count;
    const bool sound = entry.position >= 0 && entry.count > 0 && end <= limits.max_context &&
                       end <= std::ssize(entry.pages) * KvLayout::kPageTokens &&
                       entry.count == (entry.fed_from ? 1 : std::ssize(entry.tokens)) &&
                       (!entry.fed_from || below(previous_samples)(*entry.fed_from)) &&
                       std::ranges::all_of(entry.pages, below(max_pages)) &&
                       std::ranges::all_of(entry.tokens, below(architecture.vocab)) &&
                       std::ssize(entry.scored) <= entry.count &&
                       std::ranges::all_of(entry.scored, below(architecture.vocab)) &&
                       below(kMaxTopLogprobs + 1)(entry.scored_top_logprobs) &&
                       std::ranges::all_of(entry.adjustments, below(architecture.vocab), &LogitAdjustment::token);
    if (!sound) fail("the {} tokens at position {} name a token or page out of range", entry.count, entry.position);
    tokens += entry.count;
  }
  if (std::ssize(batch) > limits.max_sequences || tokens > limits.max_step_tokens) {
    fail("a step of {} sequences and {} tokens exceeds the back end's limits", batch.size(), tokens);
  }
}

std::span<const uint32_t> checked_mask(const BatchEntry& entry, int vocab) {
  if (!entry.mask || !entry.sampling) return {};
  const std::span<const uint32_t> mask = entry.mask();
  if (std::ssize(mask) != mask_words(vocab)) fail("a mask of {} words does not fit {} tokens", mask.size(), vocab);
  return mask;
}

int count_samples(std::span<const BatchEntry> batch) {
  return static_cast<int>(
      std::ranges::count_if(batch, [](const BatchEntry& entry) { return entry.sampling.has_value(); }));
}

}  // namespace stoker
