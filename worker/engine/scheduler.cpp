#include "worker/engine/scheduler.h"

#include <algorithm>
#include <cmath>
#include <thread>
#include <utility>

#include "base/error.h"

namespace stoker {

void check_finite(const Sample& sample) {
  if (std::isnan(sample.chosen.logprob)) fail("the logits are not finite: the weights or the KV cache are damaged");
}

// One that is still being sampled counts, as the back end can feed it on.
int32_t Scheduler::Sequence::unsubmitted() const {
  if (submitted > last_input) return 0;
  return std::max(static_cast<int32_t>(tokens.size()) - submitted, 1);
}

bool Scheduler::Lane::has_room() const {
  if (in_flight.empty()) return true;
  return in_flight.size() < max_steps_in_flight && !in_flight.back().reports_at_once() &&
         !in_flight.back().shapes_next_step;
}

Scheduler::Scheduler(Backend& backend, const BackendLimits& limits, int steps_in_flight, Backend* prefill_lane)
    : limits_(limits), lanes_{{&backend, static_cast<size_t>(steps_in_flight)}} {
  // One step at a time: a prefill step is hundreds of launches, and if a second filled the driver's queue, submitting
  // it would block this thread. Nor can a token be fed from one lane to the other.
  if (prefill_lane != nullptr) lanes_.push_back({prefill_lane, 1});
}

size_t Scheduler::lane_for(const Sequence& sequence) const {
  return lanes_.size() > kPrefillLane && sequence.unsubmitted() > 1 ? kPrefillLane : kMainLane;
}

void Scheduler::run(const Run& run, const SequenceStart& start) {
  const SequenceId id = run.sequence;
  const bool copies = run.copy_from >= 0;
  const auto copy_to = static_cast<size_t>(run.computed / KvLayout::kPageTokens);
  if (by_id_.contains(id) || run.computed < 0 || run.computed >= std::ssize(start.tokens) ||
      (start.scores_prompt && run.computed > 0) || (copies && copy_to >= run.pages.size())) {
    fail("cannot run choice {} of request {} from token {} of {} on {} pages", id.choice, id.request, run.computed,
         start.tokens.size(), run.pages.size());
  }

  const SamplingRule& rule = start.rule;
  sequences_.push_back({
      .id = id,
      .tokens = std::vector(start.tokens.begin(), start.tokens.end()),
      .pages = run.pages,
      .sampling = {start.choice.seed, rule.temperature, rule.top_p, rule.min_p, rule.top_k, rule.top_logprobs},
      .penalties = Penalties(rule, start.tokens.first(start.prompt_tokens), start.tokens.subspan(start.prompt_tokens)),
      .scored_tokens = start.scores_prompt ? static_cast<int32_t>(start.prompt_tokens) - 1 : 0,
      .last_input = static_cast<int32_t>(start.prompt_tokens) + start.choice.max_tokens - 2,
      .submitted = run.computed,
      .copying = copies,
  });
  Sequence& sequence = sequences_.back();
  if (start.grammar.compiled) sequence.grammar.emplace(start.grammar, start.tokens.subspan(start.prompt_tokens));
  sequence.lane = lane_for(sequence);
  by_id_[id] = &sequence;
  // At once, because the page counts as filled even if the sequence is paused before its first step.
  if (copies) lanes_[sequence.lane].backend->copy_page(run.copy_from, run.pages[copy_to]);
}

void Scheduler::grant(const Grant& grant) {
  const auto found = by_id_.find(grant.sequence);
  if (found == by_id_.end()) return;
  std::vector<int32_t>& pages = found->second->pages;
  pages.insert(pages.end(), grant.pages.begin(), grant.pages.end());
}

void Scheduler::pause(const SequenceId& id) {
  if (const auto found = by_id_.find(id); found != by_id_.end()) found->second->state = State::kPaused;
}

void Scheduler::cancel(const SequenceId& id) {
  if (const auto node = by_id_.extract(id)) node.mapped()->state = State::kCancelled;
}

bool Scheduler::submit() {
  bool busy = false;
  for (size_t index = 0; index < lanes_.size(); ++index) {
    Lane& lane = lanes_[index];
    while (lane.has_room()) {
      Step step = plan_step(index);
      if (step.shares.empty()) break;
      lane.backend->submit(batch_);
      lane.in_flight.push_back(std::move(step));
    }
    busy |= !lane.in_flight.empty();
  }
  return busy;
}

Scheduler::Step Scheduler::plan_step(size_t lane) {
  Step step;
  batch_.clear();
  std::vector<Sequence*> prefills;
  for (Sequence& sequence : sequences_) {
    if (sequence.state != State::kRunning || sequence.lane != lane) continue;
    if (sequence.unsubmitted() > 1) {
      prefills.push_back(&sequence);
    } else {
      add_to_step(sequence, step);
    }
  }
  for (Sequence* sequence : prefills) add_to_step(*sequence, step);
  return step;
}

void Scheduler::add_to_step(Sequence& sequence, Step& step) {
  const int32_t position = sequence.submitted;
  const int32_t leased = static_cast<int32_t>(sequence.pages.size()) * KvLayout::kPageTokens - position;
  const int32_t count = std::min({sequence.unsubmitted(), leased, limits_.max_step_tokens - step.tokens});
  if (count <= 0 || std::ssize(batch_) == limits_.max_sequences) return;

  const int32_t end = position + count;
  const auto pages = static_cast<size_t>((end - 1) / KvLayout::kPageTokens) + 1;
  BatchEntry entry{.position = position, .count = count, .pages = std::span(sequence.pages).first(pages)};
  if (position < std::ssize(sequence.tokens)) {
    entry.tokens = std::span(sequence.tokens).subspan(static_cast<size_t>(position), static_cast<size_t>(count));
  } else {
    entry.fed_from = sequence.newest_sample;
  }

  const int32_t scores = std::clamp(sequence.scored_tokens - position, 0, count);
  if (scores > 0) {
    entry.scored = std::span(sequence.tokens).subspan(static_cast<size_t>(position) + 1, static_cast<size_t>(scores));
    entry.scored_top_logprobs = sequence.sampling.top_logprobs;
  }

  const bool samples = end >= std::ssize(sequence.tokens);
  if (samples) {
    entry.sampling = sequence.sampling;
    entry.adjustments = sequence.penalties.adjustments();
    if (sequence.grammar) entry.mask = [&sequence] { return sequence.grammar->allowed_tokens(); };
    sequence.newest_sample = step.samples++;
    step.has_first_token |= !sequence.has_sampled;
    step.shapes_next_step |= sequence.penalties.depend_on_tokens() || sequence.grammar;
    sequence.has_sampled = true;
  }
  sequence.submitted = end;
  ++sequence.steps_in_flight;
  step.tokens += count;
  step.shares.push_back({&sequence, end, samples, scores});
  batch_.push_back(entry);
}

// If both lanes are ready, they take turns.
size_t Scheduler::wait_for_lane() {
  if (lanes_.size() == 1 || lanes_[kPrefillLane].in_flight.empty()) return kMainLane;
  if (lanes_[kMainLane].in_flight.empty()) return kPrefillLane;
  for (size_t lane = 1 - last_collected_;; lane = 1 - lane) {
    if (lanes_[lane].backend->ready()) return lane;
    std::this_thread::yield();
  }
}

std::vector<StepResult> Scheduler::collect() {
  last_collected_ = wait_for_lane();
  Lane& lane = lanes_[last_collected_];
  const std::span<const Sample> samples = lane.backend->collect();
  const Step step = std::move(lane.in_flight.front());
  lane.in_flight.pop_front();

  std::vector<StepResult> results;
  results.reserve(step.shares.size());
  auto next_sample = samples.begin();
  auto next_score = samples.begin() + step.samples;
  for (const Step::Share& share : step.shares) {
    Sequence& sequence = *share.sequence;
    --sequence.steps_in_flight;
    sequence.copying = false;
    StepResult result{.sequence = sequence.id, .computed = share.computed};
    sequence.prompt_scores.insert(sequence.prompt_scores.end(), next_score, next_score + share.scores);
    next_score += share.scores;
    if (share.samples) {
      const Sample& sample = result.sample.emplace(*next_sample++);
      check_finite(sample);
      sequence.tokens.push_back(sample.chosen.token);
      sequence.penalties.add_generated(sample.chosen.token);
      if (sequence.grammar) sequence.grammar->add_generated(sample.chosen.token);
    }
    sequence.lane = lane_for(sequence);
    if (sequence.state != State::kCancelled) results.push_back(result);
  }
  if (step.shapes_next_step && !step.reports_at_once() && lane.max_steps_in_flight > 1) submit();
  return results;
}

std::vector<Sample> Scheduler::take_prompt_scores(const SequenceId& id) {
  return std::exchange(by_id_.at(id)->prompt_scores, {});
}

std::vector<SequenceId> Scheduler::take_released() {
  std::vector<SequenceId> released;
  sequences_.remove_if([&](const Sequence& sequence) {
    if (sequence.state == State::kRunning || sequence.steps_in_flight > 0) return false;
    if (sequence.state == State::kPaused) by_id_.erase(sequence.id);
    if (sequence.copying) lanes_[sequence.lane].backend->synchronize();
    released.push_back(sequence.id);
    return true;
  });
  return released;
}

}  // namespace stoker
