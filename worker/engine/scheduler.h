#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "ipc/engine_protocol.h"
#include "worker/api/grammar.h"
#include "worker/api/plan.h"
#include "worker/backends/backend.h"
#include "worker/engine/penalties.h"

namespace stoker {

// What a sequence is when it begins to run.
struct SequenceStart {
  std::span<const TokenId> tokens;  // the prompt, then what has been generated
  size_t prompt_tokens = 0;
  ChoicePlan choice;
  const SamplingRule& rule;
  Grammar grammar;             // empty if the answer is free
  bool scores_prompt = false;  // if so, it has no token yet and is run from the start
};

// What one step did for one sequence.
struct StepResult {
  SequenceId sequence;
  int32_t computed = 0;
  std::optional<Sample> sample;  // none in mid-prefill
};

// Throws an Error if the logits behind a sample were not finite.
void check_finite(const Sample& sample);

// Continuous batching with chunked prefill: each step takes one token of every sequence that is decoding, and fills
// the rest with prompts, oldest first. It does no I/O. For one thread; the back ends must outlive it.
//
// With a prefill lane, prompts run there instead, while decode steps go on. A sequence is in that lane exactly as long
// as it has more than one token to compute, so an instance that takes it over picks the lane that it would have had.
class Scheduler {
 public:
  // With two steps in flight, one runs while the results of the other are handled.
  Scheduler(Backend& backend, const BackendLimits& limits, int steps_in_flight, Backend* prefill_lane = nullptr);

  // The sequence must not be running.
  void run(const Run& run, const SequenceStart& start);
  // These three ignore a sequence that is not running.
  void grant(const Grant& grant);
  void pause(const SequenceId& id);   // its steps in flight still give results
  void cancel(const SequenceId& id);  // they give none

  // Submits as many steps as may be in flight. False if there is nothing to collect.
  bool submit();
  // Waits for the oldest step of the lane that is first to finish one. A step that had to wait for its tokens is
  // submitted at once, so that it too runs while the results are handled.
  std::vector<StepResult> collect();
  // The scores of its prompt, for a sequence whose first sample collect() has just given. Otherwise none.
  std::vector<Sample> take_prompt_scores(const SequenceId& id);
  // The paused and cancelled sequences whose pages the back end has stopped using since the last call.
  std::vector<SequenceId> take_released();

 private:
  static constexpr size_t kMainLane = 0;
  static constexpr size_t kPrefillLane = 1;
  static constexpr int32_t kLongStepTokens = 512;

  enum class State : uint8_t { kRunning, kPaused, kCancelled };

  struct Sequence {
    SequenceId id;
    std::vector<TokenId> tokens;
    std::vector<int32_t> pages;
    SamplingParams sampling;
    Penalties penalties;
    std::optional<GrammarState> grammar;
    int32_t scored_tokens = 0;  // how many inputs, from the first on, predict a prompt token that is to be scored
    std::vector<Sample> prompt_scores;
    int32_t last_input = 0;  // the position of the input that gives its last token
    int32_t submitted = 0;   // tokens that have been input to a step, collected or not
    bool copying = false;    // no step that follows its page copy has been collected
    bool has_sampled = false;
    int32_t newest_sample = 0;  // its place among the samples of the last step that it was in
    int steps_in_flight = 0;
    State state = State::kRunning;
    size_t lane = kMainLane;

    int32_t unsubmitted() const;
  };

  struct Step {
    struct Share {
      Sequence* sequence;
      int32_t computed;
      bool samples;
      int32_t scores;
    };
    std::vector<Share> shares;
    int32_t tokens = 0;
    int32_t samples = 0;
    bool has_first_token = false;
    // Penalties and grammars need the token, so nothing is submitted until it has been collected. Going on without
    // their sequences would split the batch in two that take turns, each reading all the weights.
    bool shapes_next_step = false;

    // Submitting another step must not delay a first token. A long step outlasts that, so the next can follow it
    // without a pause.
    bool reports_at_once() const { return has_first_token && tokens < kLongStepTokens; }
  };

  struct Lane {
    Backend* backend;
    size_t max_steps_in_flight;
    std::deque<Step> in_flight;

    bool has_room() const;
  };

  size_t lane_for(const Sequence& sequence) const;
  size_t wait_for_lane();
  Step plan_step(size_t lane);
  void add_to_step(Sequence& sequence, Step& step);

  BackendLimits limits_;
  std::vector<Lane> lanes_;
  size_t last_collected_ = kMainLane;
  std::list<Sequence> sequences_;          // oldest first, until released
  std::map<SequenceId, Sequence*> by_id_;  // those that are not cancelled
  std::vector<BatchEntry> batch_;
};

}  // namespace stoker
