#include "supervisor/journal/dispatcher.h"

#include <algorithm>

#include "base/error.h"

namespace stoker {

RequestId Dispatcher::submit(Parse source, Client& client) {
  const RequestId id = next_request_++;
  source.request = id;
  requests_[id] = Request{.id = id, .client = &client, .source = std::move(source)};
  dispatch();
  return id;
}

RequestId Dispatcher::inherit(Request request, Client& client) {
  request.client = &client;
  const RequestId id = request.id = request.source.request = next_request_++;
  requests_[id] = std::move(request);
  dispatch();
  return id;
}

void Dispatcher::set_paused(bool paused) {
  paused_ = paused;
  for (auto next = requests_.begin(); paused && next != requests_.end();) recall((next++)->second);
  dispatch();
}

bool Dispatcher::at_rest() const {
  return std::ranges::all_of(engines_, [](const auto& entry) { return entry.second.requests.empty(); });
}

void Dispatcher::cancel(RequestId id) {
  Request* request = find(id);
  if (request == nullptr || request->client == nullptr) return;
  request->client = nullptr;
  if (request->state == Request::State::kParsing) engines_.at(request->engine).send(Close{id});
  recall(*request);
  dispatch();
}

void Dispatcher::add_engine(EngineId id, std::shared_ptr<PageLedger> ledger, int max_sequences, Send send) {
  engines_[id] = Engine{.ledger = std::move(ledger), .max_sequences = max_sequences, .send = std::move(send)};
  dispatch();
}

void Dispatcher::retire_engine(EngineId id) {
  const auto engine = engines_.find(id);
  if (engine == engines_.end()) return;
  engine->second.retiring = true;
  if (trial_ && trial_->engine == id) trial_.reset();
  for (const RequestId request : std::set(engine->second.requests)) recall(requests_.at(request));
  dispatch();
}

bool Dispatcher::engine_idle(EngineId id) const {
  const auto engine = engines_.find(id);
  return engine == engines_.end() || engine->second.requests.empty();
}

Dispatcher::Loss Dispatcher::remove_engine(EngineId id) {
  Loss loss;
  const auto engine = engines_.find(id);
  if (engine == engines_.end()) return loss;
  loss.requests.assign(engine->second.requests.begin(), engine->second.requests.end());
  if (trial_ && trial_->engine == id) {
    loss.on_trial = loss.requests == std::vector{trial_->request};
    trial_.reset();
  }
  for (const RequestId request_id : loss.requests) {
    Request& request = requests_.at(request_id);
    for (int32_t choice = 0; choice < std::ssize(request.sequences); ++choice) {
      if (!request.sequences[choice].on_engine()) continue;
      loss.quarantine.push_back(request.sequences[choice].kv.surrender_writable());
      released(request, choice);
    }
    request.state = Request::State::kClosing;
    settle(request);
  }
  engines_.erase(engine);
  return loss;
}

void Dispatcher::distrust(PageLedger& ledger) {
  ledger.distrust();
  for (auto& [id, request] : requests_) {
    for (int32_t choice = 0; choice < std::ssize(request.sequences); ++choice) {
      const Sequence& sequence = request.sequences[choice];
      if (sequence.state == Sequence::State::kRunning && sequence.kv.holds_pages_of(ledger)) pause({id, choice});
    }
  }
}

void Dispatcher::receive(EngineId from, Parsed parsed) {
  Request* request = find(parsed.request);
  if (request == nullptr || request->state != Request::State::kParsing || request->engine != from) return;
  const auto empty = [](const ParsedChoice& choice) { return choice.prompt.empty() || choice.max_tokens < 1; };
  if (parsed.choices.empty() || std::ranges::any_of(parsed.choices, empty)) fail("the engine parsed an empty request");

  request->source = {};
  request->plan = std::move(parsed.plan);
  request->cache_salt = std::move(parsed.cache_salt);
  request->streamed = parsed.streamed;
  request->may_skip_prompts = parsed.may_skip_prompts;
  for (ParsedChoice& choice : parsed.choices) {
    Sequence& sequence = request->sequences.emplace_back();
    sequence.journal.prompt_tokens = static_cast<int32_t>(choice.prompt.size());
    sequence.journal.tokens = std::move(choice.prompt);
    sequence.most_tokens = sequence.journal.prompt_tokens + choice.max_tokens;
  }
  recall(*request);
  dispatch();
}

void Dispatcher::receive(EngineId from, const Refused& refused) {
  Request* request = find(refused.request);
  if (request == nullptr || request->state != Request::State::kParsing || request->engine != from) return;
  std::exchange(request->client, nullptr)->refuse(refused.status, refused.body);
  recall(*request);
  dispatch();
}

void Dispatcher::receive(EngineId from, const Progress& progress) {
  if (!engines_.contains(from)) return;
  const bool on_trial = trial_.has_value();
  for (const Advance& advance : progress.advances) record(request_running(from, advance.sequence), advance);
  for (const Output& output : progress.outputs) {
    Request* request = find(output.request);
    if (request == nullptr || request->engine != from || request->client == nullptr) continue;
    request->client->write(output.bytes, request->streamed, output.last);
    if (!output.last) continue;
    request->client = nullptr;
    recall(*request);
  }
  for (const SequenceId id : progress.released) {
    Request& request = request_running(from, id);
    released(request, id.choice);
    settle(request);
  }
  // Most steps change nothing that admission looks at.
  if (on_trial || !progress.released.empty() || !starved_.empty()) dispatch();
}

size_t Dispatcher::running_requests() const {
  return std::ranges::count_if(
      requests_, [](const auto& entry) { return std::ranges::any_of(entry.second.sequences, &Sequence::on_engine); });
}

Request* Dispatcher::find(RequestId id) {
  const auto entry = requests_.find(id);
  return entry == requests_.end() ? nullptr : &entry->second;
}

Request& Dispatcher::request_running(EngineId engine, SequenceId id) {
  Request* request = find(id.request);
  if (request == nullptr || request->engine != engine || id.choice < 0 || id.choice >= std::ssize(request->sequences) ||
      !request->sequences[id.choice].on_engine()) {
    fail("the engine reports on choice {} of request {}, which it is not running", id.choice, id.request);
  }
  return *request;
}

void Dispatcher::record(Request& request, const Advance& advance) {
  Sequence& sequence = request.sequences[advance.sequence.choice];
  sequence.kv.advance(advance.computed, sequence.journal.tokens, request.cache_salt);
  if (advance.token >= 0 || advance.computed > request.furthest) request.kills = 0;
  request.furthest = std::max(request.furthest, advance.computed);
  if (advance.token < 0) return;
  sequence.journal.tokens.push_back(advance.token);
  sequence.journal.records += advance.record;
  sequence.finished = advance.finished;
  ++totals_.generated_tokens;
  if (request.client != nullptr) request.client->count_token();
  count_trial_token(request, advance.sequence.choice);
  if (sequence.state != Sequence::State::kRunning) return;
  if (sequence.finished) {
    sequence.state = Sequence::State::kStopping;
    starved_.erase(advance.sequence);
  } else if (!starved_.empty() || !grow(advance.sequence)) {
    starved_.insert(advance.sequence);
  }
}

void Dispatcher::place(Request& request, EngineId engine, Request::State state) {
  request.state = state;
  request.engine = engine;
  engines_.at(engine).requests.insert(request.id);
}

// Takes the request back from its engine, if it has one. It may be gone afterwards: see settle().
void Dispatcher::recall(Request& request) {
  if (request.state == Request::State::kOpen) engines_.at(request.engine).send(Close{request.id});
  request.state = Request::State::kClosing;
  for (int32_t choice = 0; choice < std::ssize(request.sequences); ++choice) {
    if (request.sequences[choice].on_engine()) request.sequences[choice].state = Sequence::State::kStopping;
    starved_.erase({request.id, choice});
  }
  settle(request);
}

void Dispatcher::pause(SequenceId id) {
  engines_.at(requests_.at(id.request).engine).send(Pause{id});
  sequence(id).state = Sequence::State::kStopping;
  starved_.erase(id);
}

void Dispatcher::released(Request& request, int32_t choice) {
  Sequence& sequence = request.sequences[choice];
  --engines_.at(request.engine).sequences;
  starved_.erase({request.id, choice});
  sequence.state = sequence.finished ? Sequence::State::kDone : Sequence::State::kWaiting;
  if (sequence.finished) sequence.kv = {};
}

// Once its engine has released everything, a closing request waits for another, or is forgotten if it has no client.
void Dispatcher::settle(Request& request) {
  if (request.state != Request::State::kClosing || std::ranges::any_of(request.sequences, &Sequence::on_engine)) return;
  if (request.engine != kNoEngine) engines_.at(request.engine).requests.erase(request.id);
  request.engine = kNoEngine;
  request.state = Request::State::kUnplaced;
  if (request.client != nullptr) return;
  if (trial_ && trial_->request == request.id) trial_.reset();
  requests_.erase(RequestId{request.id});
}

void Dispatcher::abort(Request& request, int status, const std::string& message) {
  if (request.client != nullptr) std::exchange(request.client, nullptr)->abort(status, message);
  recall(request);
}

}  // namespace stoker
