#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ipc/engine_protocol.h"
#include "supervisor/journal/sequence_pages.h"

namespace stoker {

using RequestId = uint64_t;
using EngineId = uint64_t;

inline constexpr EngineId kNoEngine = 0;

// Where a request's answer goes. No call may reach back into the Dispatcher. After `last`, refuse() or abort() there
// is no further call.
class Client {
 public:
  virtual ~Client() = default;

  virtual void count_token() = 0;
  virtual void write(std::string_view bytes, bool streamed, bool last) = 0;
  // The engine's own error response.
  virtual void refuse(int status, std::string_view body) = 0;
  // May come after write().
  virtual void abort(int status, const std::string& message) = 0;
  // Like abort(), for a request that has been found to kill engines.
  virtual void convict(const std::string& message) { abort(500, message); }
};

struct Sequence {
  enum class State : uint8_t {
    kWaiting,
    kRunning,
    kStopping,  // the engine has yet to release it
    kDone,
  };

  State state = State::kWaiting;
  ChoiceJournal journal;
  int32_t most_tokens = 0;  // the prompt and all that may be generated
  bool has_run = false;
  bool finished = false;
  SequencePages kv;

  bool on_engine() const { return state == State::kRunning || state == State::kStopping; }
  static auto fields(auto& m) { return std::tie(m.journal, m.most_tokens, m.has_run, m.finished); }
};

// A request's journal: all that a successor needs to carry on with it.
struct Request {
  enum class State : uint8_t {
    kUnplaced,  // no engine has it
    kParsing,
    kOpen,
    kClosing,  // its engine has yet to release some sequences
  };

  RequestId id = 0;
  State state = State::kUnplaced;
  EngineId engine = kNoEngine;
  Client* client = nullptr;  // null once it has been answered or has gone

  Parse source;  // its body is dropped once parsed
  std::string plan;
  std::string cache_salt;
  bool streamed = false;
  bool may_skip_prompts = false;    // see Parsed
  std::vector<Sequence> sequences;  // empty until parsed

  int kills = 0;         // of engines that had it, since it last got any further
  int32_t furthest = 0;  // the most tokens that one of its sequences has had computed
  int faults = 0;        // raised by engines that had it, since it last passed a trial
  int faults_alone = 0;  // those of them during its trial

  bool parsed() const { return !sequences.empty(); }
  static auto fields(auto& m) {
    return std::tie(m.source, m.plan, m.cache_salt, m.streamed, m.may_skip_prompts, m.sequences);
  }
};

}  // namespace stoker
