// The Dispatcher's choice of what runs next, and on which pages.

#include <algorithm>
#include <utility>

#include "supervisor/journal/dispatcher.h"

namespace stoker {
namespace {

// Pages are granted this far ahead of the journal, so that an engine with steps in flight never waits for one.
constexpr int32_t kLookaheadTokens = 16;
constexpr size_t kLargeBodyBytes = size_t{256} * 1024;

int32_t tokens_to_cover(const Sequence& sequence) {
  return std::min(static_cast<int32_t>(sequence.journal.tokens.size()) + kLookaheadTokens, sequence.most_tokens);
}

bool fits(const Request& request, const PageLedger& ledger) {
  // A hand-over needs one page more, to copy from.
  const int64_t room = int64_t{ledger.capacity() - 1} * ledger.page_tokens();
  return std::ranges::all_of(request.sequences, [room](const Sequence& each) { return each.most_tokens <= room; });
}

}  // namespace

bool Dispatcher::all_fit(const PageLedger& ledger) const {
  return std::ranges::all_of(requests_, [&ledger](const auto& entry) { return fits(entry.second, ledger); });
}

void Dispatcher::dispatch() {
  if (engines_.empty() || paused_) return;
  arrange_trial();
  while (!starved_.empty()) {
    const SequenceId oldest = *starved_.begin();
    const PageLedger& ledger = *engines_.at(requests_.at(oldest.request).engine).ledger;
    if (!grow(oldest)) {
      preempt_for(oldest, ledger);
      break;
    }
    starved_.erase(oldest);
  }
  run_oldest_first();
}

// An engine gets one large body at a time, so small ones pass the rest, and those are not copied while they wait.
void Dispatcher::send_to_parse(Request& request, EngineId engine_id) {
  Engine& engine = engines_.at(engine_id);
  if (request.source.body.size() > kLargeBodyBytes) {
    const Request* earlier = find(engine.large_parse);
    if (earlier != nullptr && earlier->state == Request::State::kParsing && earlier->engine == engine_id) return;
    engine.large_parse = request.id;
  }
  place(request, engine_id, Request::State::kParsing);
  try {
    engine.send(request.source);
  } catch (const std::bad_alloc&) {
    abort(request, 503, "there was no memory to pass its body to the engine");
  }
}

void Dispatcher::run_oldest_first() {
  bool pages_left = starved_.empty();
  for (auto next = requests_.begin(); next != requests_.end();) {
    Request& request = (next++)->second;
    if (request.state == Request::State::kParsing || request.state == Request::State::kClosing) continue;
    const EngineId engine_id = request.state == Request::State::kOpen ? request.engine : engine_for(request);
    if (engine_id == kNoEngine) continue;
    const Engine& engine = engines_.at(engine_id);

    if (!request.parsed()) {
      send_to_parse(request, engine_id);
    } else if (!fits(request, *engine.ledger)) {
      abort(request, 503, "the KV cache has become too small for this request");
    } else {
      pages_left = run_choices(request, engine_id, pages_left);
    }
  }
}

// Beside other requests, one has at most half of an engine's sequences and half of its pages, but always one choice.
// Returns whether there are still pages left.
bool Dispatcher::run_choices(Request& request, EngineId engine_id, bool pages_left) {
  const Engine& engine = engines_.at(engine_id);
  const bool alone = requests_.size() == 1 || suspect(request);
  const int64_t room = int64_t{engine.ledger->capacity()} * engine.ledger->page_tokens();
  int64_t sequences = 0;
  int64_t tokens = 0;
  for (int32_t choice = 0; choice < std::ssize(request.sequences); ++choice) {
    const Sequence& sequence = request.sequences[choice];
    if (sequence.finished) continue;
    tokens += tokens_to_cover(sequence);
    ++sequences;
    if (sequences > 1 && !alone && (2 * sequences > engine.max_sequences || 2 * tokens > room)) {
      if (sequence.state == Sequence::State::kRunning) pause({request.id, choice});
    } else if (pages_left && sequence.state == Sequence::State::kWaiting && engine.sequences < engine.max_sequences) {
      pages_left = admit(request, choice, engine_id);
    }
  }
  return pages_left;
}

// The least loaded engine that may have the request.
EngineId Dispatcher::engine_for(const Request& request) const {
  if (trial_ && trial_->request == request.id) return engine_idle(trial_->engine) ? trial_->engine : kNoEngine;
  if (suspect(request)) return kNoEngine;
  const auto load = [](const Engine& engine) { return std::pair(engine.sequences, engine.requests.size()); };
  EngineId best = kNoEngine;
  for (const auto& [id, engine] : engines_) {
    if (engine.retiring || (trial_ && trial_->engine == id)) continue;
    if (best == kNoEngine || load(engine) < load(engines_.at(best))) best = id;
  }
  return best;
}

bool Dispatcher::admit(Request& request, int32_t choice, EngineId engine_id) {
  Engine& engine = engines_.at(engine_id);
  Sequence& sequence = request.sequences[choice];
  std::span<const int32_t> skippable = sequence.journal.tokens;
  if (!request.may_skip_prompts && std::ssize(skippable) == sequence.journal.prompt_tokens) {
    sequence.kv = {};
    skippable = {};
  }
  sequence.kv.prepare(engine.ledger, skippable, request.cache_salt);
  if (!cover_taking_from_waiting({request.id, choice}, *engine.ledger)) return false;

  if (!std::exchange(sequence.has_run, true)) {
    sequence.journal.cached_tokens = sequence.kv.computed();
    totals_.prompt_tokens += sequence.journal.prompt_tokens;
    totals_.cached_tokens += sequence.journal.cached_tokens;
  }
  if (request.state != Request::State::kOpen) {
    place(request, engine_id, Request::State::kOpen);
    Open open{.request = request.id, .plan = request.plan};
    for (const Sequence& each : request.sequences) open.choices.push_back(each.journal);
    engine.send(std::move(open));
  }
  sequence.state = Sequence::State::kRunning;
  ++engine.sequences;
  engine.send(Run{.sequence = {request.id, choice},
                  .computed = sequence.kv.computed(),
                  .cached_tokens = sequence.journal.cached_tokens,
                  .pages = sequence.kv.pages(),
                  .copy_from = sequence.kv.copy_from()});
  return true;
}

bool Dispatcher::grow(SequenceId id) {
  const Engine& engine = engines_.at(requests_.at(id.request).engine);
  const std::vector<int32_t>& pages = sequence(id).kv.pages();
  const auto before = std::ssize(pages);
  if (!cover_taking_from_waiting(id, *engine.ledger)) return false;
  if (std::ssize(pages) > before) engine.send(Grant{id, {pages.begin() + before, pages.end()}});
  return true;
}

// Waiting sequences give up their pages youngest first. What they had published stays in the prefix cache.
bool Dispatcher::cover_taking_from_waiting(SequenceId id, const PageLedger& ledger) {
  Sequence& needy = sequence(id);
  const int32_t wanted = tokens_to_cover(needy);
  if (needy.kv.cover(wanted)) return true;
  for (auto entry = requests_.rbegin(); entry != requests_.rend(); ++entry) {
    for (Sequence& other : entry->second.sequences) {
      if (&other == &needy || other.state != Sequence::State::kWaiting || !other.kv.holds_pages_of(ledger)) continue;
      other.kv = {};
      if (needy.kv.cover(wanted)) return true;
    }
  }
  return false;
}

// Pauses the youngest running sequence that is younger than `id`, unless pages are on their way back already.
void Dispatcher::preempt_for(SequenceId id, const PageLedger& ledger) {
  std::optional<SequenceId> victim;
  for (const auto& [request_id, request] : requests_) {
    for (int32_t choice = 0; choice < std::ssize(request.sequences); ++choice) {
      const Sequence& other = request.sequences[choice];
      if (!other.on_engine() || !other.kv.holds_pages_of(ledger)) continue;
      if (other.state == Sequence::State::kStopping) return;
      if (id < SequenceId{request_id, choice}) victim = {request_id, choice};
    }
  }
  if (!victim) return;
  pause(*victim);
  ++totals_.preemptions;
}

}  // namespace stoker
