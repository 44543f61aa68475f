#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/common/sampling.h"
#include "worker/model/architecture.h"

namespace stoker {

// One sequence's share of a step: `count` tokens from `position` on, whose keys and values are written to `pages`.
struct BatchEntry {
  int32_t position = 0;
  int32_t count = 0;
  // The `count` input tokens, or none if `fed_from` is set.
  std::span<const int32_t> tokens;
  // The single input token is that sample of the step submitted before this one, which may still be running.
  std::optional<int32_t> fed_from;
  // The sequence's pages from its first token on; they cover position + count.
  std::span<const int32_t> pages;
  // If set, a token is sampled after the last input token.
  std::optional<SamplingParams> sampling;
  std::span<const LogitAdjustment> adjustments;
  // If set, gives the mask_words(vocab) words of the tokens that may be sampled (kernels/common/sampling.h, which is
  // also XGrammar's layout). submit() calls it once, if it can after the device has begun the step, so that working the
  // mask out takes none of the device's time. The sample's log-probabilities and top tokens are those of the unmasked
  // model.
  std::function<std::span<const uint32_t>()> mask;
  // Tokens to score, at most `count`: scored[i] is taken to follow input token i. Each gives a Sample whose chosen
  // token is that one, with `scored_top_logprobs` of the likeliest. Any entry may score, whether or not it samples.
  std::span<const int32_t> scored;
  int32_t scored_top_logprobs = 0;  // at most kMaxTopLogprobs
};

struct BackendLimits {
  int max_sequences = 0;    // entries in a step
  int max_step_tokens = 0;  // tokens in a step
  int max_context = 0;      // tokens in a sequence
};

// The two regions, as the device addresses them. The addresses hold for the life of the process, but the memory is
// absent while the worker is detached, and after a restore the KV region may have another number of pages.
struct BackendMemory {
  const std::byte* weights = nullptr;
  std::byte* kv = nullptr;
  int32_t max_pages = 0;  // how many pages fit the addresses reserved
};

// Runs the model on one device. One thread calls it. Equal steps give equal bits in every process that has the same
// tuning. An Error from any call means that the process cannot go on.
class Backend {
 public:
  static constexpr int kMaxStepsInFlight = 2;

  virtual ~Backend() = default;

  // Does all that would otherwise slow the first steps, writing no page but `scratch_page`. `tuning` is the text of
  // a tuning file, or empty; what it lacks, or all of it if it is stale, is measured. Returns the tuning in use.
  virtual std::string warm_up(const BackendMemory& memory, int32_t scratch_page, std::string_view tuning) = 0;

  // Starts a step, after those submitted before. The entries are not used once it has returned.
  virtual void submit(std::span<const BatchEntry> batch) = 0;

  // False while collect() would only wait for the device. A step must be in flight.
  virtual bool ready() = 0;

  // Waits for the oldest step not yet collected, whose KV writes are then visible to other processes. Returns one
  // sample for each entry that asked for one, in order, and after all those, one for each scored token, in order.
  // They are valid until the next call on this object.
  virtual std::span<const Sample> collect() = 0;

  // Copies a whole page, in order with the steps.
  virtual void copy_page(int32_t from, int32_t to) = 0;

  // Waits for all work, so that the regions can be detached.
  virtual void synchronize() = 0;

  // The logits behind one sample of the last step. No step may be in flight.
  virtual std::vector<float> logits(int sample) = 0;
};

}  // namespace stoker
