#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "supervisor/journal/request.h"

namespace stoker {

// Keeps the journals of one worker's requests, and decides which engine runs each and on which KV pages. It does no
// I/O and knows no time.
//
// Requests are admitted oldest first. When the pool is full a sequence takes pages from younger ones, which resume
// later, so the oldest always moves. Beside others, a request runs only as many choices as fit in half an engine.
// A request that was present at two faults is put on trial: it gets an engine to
// itself until it has gone past the place of the fault, and is failed if the engine faults twice meanwhile.
class Dispatcher {
 public:
  using Send = std::function<void(const ToEngine&)>;  // must not call back

  // What a dead engine leaves behind.
  struct Loss {
    std::vector<PageRefs> quarantine;  // keep it until the process has been reaped
    std::vector<RequestId> requests;
    bool on_trial = false;
  };

  struct Totals {
    uint64_t prompt_tokens = 0;
    uint64_t cached_tokens = 0;
    uint64_t generated_tokens = 0;
    uint64_t preemptions = 0;
  };

  // The client must stay until its last call or cancel().
  RequestId submit(Parse source, Client& client);
  void cancel(RequestId id);

  void add_engine(EngineId id, std::shared_ptr<PageLedger> ledger, int max_sequences, Send send);
  // Begins a planned hand-over: the engine gets no more work and gives back what it has.
  void retire_engine(EngineId id);
  bool engine_idle(EngineId id) const;
  // The engine is dead or idle. Its requests wait for another, which they get at the next dispatch().
  Loss remove_engine(EngineId id);

  // The engine raised the fault itself, so one of its requests may be the cause. True if one has now been failed.
  bool blame(const Loss& loss, const std::string& cause);
  // The same for an engine that was killed, perhaps for the memory that a request took. As anyone may kill an engine,
  // only the requests that have got no further since the kill before are blamed.
  bool blame_for_kill(const Loss& loss, const std::string& cause);
  // The region may be corrupt: every sequence is computed again from its journal.
  void distrust(PageLedger& ledger);

  // These throw an Error if the engine breaks the protocol.
  void receive(EngineId from, Parsed parsed);
  void receive(EngineId from, const Refused& refused);
  void receive(EngineId from, const Progress& progress);

  // Starts all that can be started. Call it after a quarantine ends and after remove_engine().
  void dispatch();

  // While paused it takes every request back from the engines, and at_rest() says when they have let go.
  void set_paused(bool paused);
  bool at_rest() const;
  const Request& request(RequestId id) const { return requests_.at(id); }
  // Takes over a request that another dispatcher had.
  RequestId inherit(Request request, Client& client);
  RequestId next_id() const { return next_request_; }
  void skip_to(RequestId id) { next_request_ = id; }

  // Whether every request could go on in a KV region of that size.
  bool all_fit(const PageLedger& ledger) const;

  size_t requests() const { return requests_.size(); }
  size_t running_requests() const;
  const Totals& totals() const { return totals_; }

 private:
  struct Engine {
    std::shared_ptr<PageLedger> ledger;
    int max_sequences = 0;
    Send send;
    bool retiring = false;
    std::set<RequestId> requests;
    int sequences = 0;          // running or stopping
    RequestId large_parse = 0;  // the latest request whose large body it was sent
  };

  struct Trial {
    RequestId request = 0;
    EngineId engine = kNoEngine;
    std::map<int32_t, int> new_tokens;  // by choice
  };

  // dispatcher.cpp: the journal
  Request* find(RequestId id);
  Request& request_running(EngineId engine, SequenceId id);
  Sequence& sequence(SequenceId id) { return requests_.at(id.request).sequences.at(id.choice); }
  void record(Request& request, const Advance& advance);
  void place(Request& request, EngineId engine, Request::State state);
  void recall(Request& request);
  void pause(SequenceId id);
  void released(Request& request, int32_t choice);
  void settle(Request& request);
  void abort(Request& request, int status, const std::string& message);

  // admission.cpp: who runs next
  EngineId engine_for(const Request& request) const;
  bool grow(SequenceId id);
  bool run_choices(Request& request, EngineId engine_id, bool pages_left);
  bool admit(Request& request, int32_t choice, EngineId engine_id);
  bool cover_taking_from_waiting(SequenceId id, const PageLedger& ledger);
  void preempt_for(SequenceId id, const PageLedger& ledger);
  void send_to_parse(Request& request, EngineId engine_id);
  void run_oldest_first();

  // trial.cpp: finding the request that kills engines
  static bool suspect(const Request& request);
  void arrange_trial();
  void count_trial_token(Request& request, int32_t choice);

  std::map<RequestId, Request> requests_;  // oldest first
  std::map<EngineId, Engine> engines_;
  std::set<SequenceId> starved_;  // running, and due more pages than the pool had
  std::optional<Trial> trial_;
  RequestId next_request_ = 1;
  bool paused_ = false;
  Totals totals_;
};

}  // namespace stoker
