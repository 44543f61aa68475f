#pragma once

#include <deque>
#include <list>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "supervisor/journal/dispatcher.h"

// A Dispatcher with model engines around it. Messages take any time to arrive, and a dead engine goes on writing until
// it is reaped. Each KV slot holds a hash of the tokens up to it, and the next token is a hash of the slots read, so a
// wrong, stale or overwritten page changes the answer.

namespace stoker::simulation {

inline constexpr int32_t kPageTokens = 4;

struct Question {
  std::vector<int32_t> prompt;
  int32_t max_tokens = 1;
  int32_t choices = 1;
  std::string salt;
  bool poisonous = false;  // an engine crashes on its second token
  bool scores_prompt = false;
};

class Asker : public Client {
 public:
  void count_token() override {}
  void write(std::string_view bytes, bool streamed, bool last) override;
  void refuse(int status, std::string_view /*body*/) override { end(status); }
  void abort(int status, const std::string& /*message*/) override { end(status); }

  std::vector<std::vector<int32_t>> expected() const;

  Question question;
  RequestId id = 0;
  std::vector<std::vector<int32_t>> tokens;  // by choice
  int status = 0;                            // 0 until it has ended

 private:
  void end(int final_status);
};

class World {
 public:
  enum class Cause : uint8_t { kUnknown, kOwnFault, kSignal };

  World(uint64_t seed, int32_t pages);

  Asker& ask(Question question);
  void hang_up(Asker& asker);

  EngineId add_engine(int max_sequences = 8);
  void kill(EngineId id, Cause cause = Cause::kUnknown);
  void retire(EngineId id);
  // Scrambles every page, as an illegal write might, and kills the engine that did it.
  void corrupt(EngineId id);
  std::vector<EngineId> serving() const;

  // One small thing happens: a message arrives, an engine steps, a dead one writes or is reaped.
  void tick();
  // Ticks until every request has ended and every dead engine is reaped. False if that takes implausibly long.
  bool settle();

  int draw(int below) { return static_cast<int>(random_() % below); }
  const std::list<Asker>& askers() const { return askers_; }
  const PageLedger& ledger() const { return *ledger_; }
  const Dispatcher& dispatcher() const { return dispatcher_; }
  int computed_tokens() const { return computed_tokens_; }
  int crashes() const { return crashes_; }

 private:
  struct Running {
    Run lease;
    bool copied = false;
  };

  struct Engine {
    std::deque<ToEngine> inbox;
    std::deque<FromEngine> outbox;
    std::map<RequestId, Open> open;
    std::map<SequenceId, Running> running;
    bool retiring = false;
    std::optional<Dispatcher::Loss> loss;  // set once it is dead
  };

  void deliver_to(Engine& engine);
  void deliver_from(EngineId id, Engine& engine);
  void step(EngineId id, Engine& engine);
  bool advance(Engine& engine, Running& running, Progress& progress);
  void scribble(Engine& engine);
  uint64_t& slot(const Run& lease, int32_t position);

  std::mt19937_64 random_;
  std::vector<uint64_t> memory_;
  std::shared_ptr<PageLedger> ledger_;
  std::list<Asker> askers_;
  std::map<RequestId, Question> questions_;
  Dispatcher dispatcher_;
  std::map<EngineId, Engine> engines_;
  EngineId next_engine_ = 1;
  int computed_tokens_ = 0;
  int crashes_ = 0;
};

}  // namespace stoker::simulation
