#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

// What the built-in engine and the supervisor say to each other about requests, on a socket beside the worker
// library's.
//
// The supervisor owns the journal and the KV pages; an engine keeps nothing that its successor would need. Parsing a
// request leaves no state behind. Opening one replays its journal, so a first run and a hand-over are the same steps:
//
//   <- Parse    Parsed or Refused ->
//   <- Open     <- Run (each sequence)    Progress -> ...    <- Grant ...
//
// A sequence is one choice of a request. Each Run ends in exactly one entry of Progress::released, after which the
// engine does not touch those pages. Messages about a sequence that is not running, or a request that is not open,
// are ignored: they crossed its end on the way.

namespace stoker {

inline constexpr int kEngineFd = 4;

inline constexpr const char* kWeightsRegion = "weights";
inline constexpr const char* kKvRegion = "kv";

// The first pages of the KV region are never leased. Instances may write them at the same time: nothing depends on
// what warm-up leaves, and all canaries write the same values.
inline constexpr int32_t kWarmUpPage = 0;
inline constexpr int32_t kCanaryPage = 1;
inline constexpr int32_t kReservedPages = 2;

// The first message, to `stoker-worker load` and `stoker-worker serve` alike.
struct EngineSetup {
  std::string folder;
  std::string device;
  int32_t max_context = 0;
  int32_t max_sequences = 0;
  int32_t max_step_tokens = 0;
  int32_t threads = 0;    // of the CPU back end; 0 is one for each core
  uint64_t kv_bytes = 0;  // of pages to lease; 0 lets the loader choose from the memory that is free
  int32_t instances = 1;  // how many the loader leaves room for
  int32_t kv_shares = 1;  // a chosen size is this fraction of the room, because other workers are still to load
  int32_t max_json_depth = 0;
  std::string tuning;
  bool fp8 = false;
  bool fp8_kv = false;
  int32_t decode_sms = 0;
  uint64_t budget_bytes = 0;  // if not 0, the regions together may take no more, whatever is free
  static auto fields(auto& m) {
    return std::tie(m.folder, m.device, m.max_context, m.max_sequences, m.max_step_tokens, m.threads, m.kv_bytes,
                    m.instances, m.kv_shares, m.max_json_depth, m.tuning, m.fp8, m.fp8_kv, m.decode_sms,
                    m.budget_bytes);
  }
};

// Sent once, before the worker library's Warm: the tuning that the other instances must use to give the same bits.
struct Tuned {
  std::string tuning;
  static auto fields(auto& m) { return std::tie(m.tuning); }
};

// Run a fixed prefill and decode on kCanaryPage. Sent only when no sequence is running.
struct Canary {};

// One short line, equal for all sound instances with the same weights and tuning.
struct CanaryAnswer {
  std::string answer;
  static auto fields(auto& m) { return std::tie(m.answer); }
};

// Answered between steps by the thread that runs them.
struct Ping {};
struct Pong {};

struct Parse {
  uint64_t request = 0;
  std::string path;  // such as "/v1/completions"
  std::string body;
  std::string model;    // the name to answer under
  uint64_t nonce = 0;   // for the response's id, and the seed if the request has none
  int64_t created = 0;  // Unix time
  static auto fields(auto& m) { return std::tie(m.request, m.path, m.body, m.model, m.nonce, m.created); }
};

struct ParsedChoice {
  std::vector<int32_t> prompt;  // never empty
  int32_t max_tokens = 0;       // at least 1; with the prompt at most max_context
  static auto fields(auto& m) { return std::tie(m.prompt, m.max_tokens); }
};

struct Parsed {
  uint64_t request = 0;
  std::string plan;  // opaque to the supervisor: all else that Open needs
  std::vector<ParsedChoice> choices;
  std::string cache_salt;
  bool streamed = false;  // server-sent events, or else one JSON body
  // If false, the answer needs the logits of every prompt token, so until a choice has a token each Run starts at 0.
  bool may_skip_prompts = true;
  static auto fields(auto& m) {
    return std::tie(m.request, m.plan, m.choices, m.cache_salt, m.streamed, m.may_skip_prompts);
  }
};

// The whole response to a request that runs no sequence: an error, or an answer such as that of /tokenize.
struct Refused {
  uint64_t request = 0;
  int32_t status = 0;
  std::string body;
  static auto fields(auto& m) { return std::tie(m.request, m.status, m.body); }
};

// A choice as the journal has it.
struct ChoiceJournal {
  std::vector<int32_t> tokens;  // the prompt, then what has been generated
  int32_t prompt_tokens = 0;
  int32_t cached_tokens = 0;  // see Run
  std::string records;        // those of its Advances, end to end
  static auto fields(auto& m) { return std::tie(m.tokens, m.prompt_tokens, m.cached_tokens, m.records); }
};

// The output of the journalled tokens has been sent already, and is not produced again.
struct Open {
  uint64_t request = 0;
  std::string plan;
  std::vector<ChoiceJournal> choices;
  static auto fields(auto& m) { return std::tie(m.request, m.plan, m.choices); }
};

struct SequenceId {
  uint64_t request = 0;
  int32_t choice = 0;
  auto operator<=>(const SequenceId&) const = default;
  static auto fields(auto& m) { return std::tie(m.request, m.choice); }
};

struct Run {
  SequenceId sequence;
  int32_t computed = 0;       // tokens whose keys and values are in the pages; fewer than the sequence has
  int32_t cached_tokens = 0;  // how much of the prompt the prefix cache gave at the first Run, for `usage`
  std::vector<int32_t> pages;
  int32_t copy_from = -1;  // if not -1, first copy this page onto the one that holds position `computed`
  static auto fields(auto& m) { return std::tie(m.sequence, m.computed, m.cached_tokens, m.pages, m.copy_from); }
};

// More pages for a running sequence. One that has none left waits for this or for Pause.
struct Grant {
  SequenceId sequence;
  std::vector<int32_t> pages;
  static auto fields(auto& m) { return std::tie(m.sequence, m.pages); }
};

// Stop running the sequence. Steps in flight are still reported, and the request stays open.
struct Pause {
  SequenceId sequence;
  static auto fields(auto& m) { return std::tie(m.sequence); }
};

// Forget the request and release its running sequences. A request whose Output was `last` closes by itself. One that
// is still to be parsed may then get no answer.
struct Close {
  uint64_t request = 0;
  static auto fields(auto& m) { return std::tie(m.request); }
};

struct Advance {
  SequenceId sequence;
  int32_t computed = 0;  // these keys and values are complete, so full pages among them can be published
  int32_t token = -1;    // the one sampled, or -1 in mid-prefill
  std::string record;    // opaque: what a replay needs beside the token, such as log-probabilities
  bool finished = false;
  static auto fields(auto& m) { return std::tie(m.sequence, m.computed, m.token, m.record, m.finished); }
};

struct Output {
  uint64_t request = 0;
  std::string bytes;  // of the response's body
  bool last = false;
  static auto fields(auto& m) { return std::tie(m.request, m.bytes, m.last); }
};

// One step's results. Tokens and the bytes they gave travel together, so the journal and the client never disagree.
struct Progress {
  std::vector<Advance> advances;
  std::vector<Output> outputs;
  std::vector<SequenceId> released;
  static auto fields(auto& m) { return std::tie(m.advances, m.outputs, m.released); }
};

using ToEngine = std::variant<EngineSetup, Canary, Ping, Parse, Open, Run, Grant, Pause, Close>;
using FromEngine = std::variant<Tuned, CanaryAnswer, Pong, Parsed, Refused, Progress>;

}  // namespace stoker
