#include "tests/supervisor/journal/simulation.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "base/overloaded.h"

namespace stoker::simulation {
namespace {

uint64_t mix(uint64_t state, uint64_t value) {
  return ((state ^ value) + 0x9e3779b97f4a7c15) * 0xbf58476d1ce4e5b9 >> 3;
}

int32_t next_token(uint64_t slots_read, int32_t choice) { return static_cast<int32_t>(mix(slots_read, choice) % 97); }

}  // namespace

void Asker::write(std::string_view bytes, bool /*streamed*/, bool last) {
  EXPECT_EQ(status, 0);
  tokens.at(bytes[0]).push_back(bytes[1]);
  if (last) end(200);
}

void Asker::end(int final_status) { EXPECT_EQ(std::exchange(status, final_status), 0); }

std::vector<std::vector<int32_t>> Asker::expected() const {
  std::vector<std::vector<int32_t>> answers(question.choices);
  for (int32_t choice = 0; choice < question.choices; ++choice) {
    uint64_t slot = 0;
    uint64_t read = 0;
    for (const int32_t token : question.prompt) read = mix(read, slot = mix(slot, token));
    while (std::ssize(answers[choice]) < question.max_tokens) {
      answers[choice].push_back(next_token(read, choice));
      read = mix(read, slot = mix(slot, answers[choice].back()));
    }
  }
  return answers;
}

World::World(uint64_t seed, int32_t pages)
    : random_(seed), memory_(pages * kPageTokens), ledger_(std::make_shared<PageLedger>(0, pages, kPageTokens)) {}

Asker& World::ask(Question question) {
  Asker& asker = askers_.emplace_back();
  asker.tokens.resize(question.choices);
  asker.question = question;
  asker.id = dispatcher_.submit({}, asker);
  questions_[asker.id] = std::move(question);
  return asker;
}

void World::hang_up(Asker& asker) {
  dispatcher_.cancel(asker.id);
  if (asker.status == 0) asker.status = 499;
}

EngineId World::add_engine(int max_sequences) {
  const EngineId id = next_engine_++;
  Engine& engine = engines_[id];
  dispatcher_.add_engine(id, ledger_, max_sequences,
                         [&engine](const ToEngine& message) { engine.inbox.push_back(message); });
  return id;
}

void World::kill(EngineId id, Cause cause) {
  Engine& engine = engines_.at(id);
  while (!engine.outbox.empty() && draw(2) == 0) deliver_from(id, engine);  // the rest are lost with it
  engine.loss = dispatcher_.remove_engine(id);
  if (cause == Cause::kOwnFault) dispatcher_.blame(*engine.loss, "crash");
  if (cause == Cause::kSignal) dispatcher_.blame_for_kill(*engine.loss, "SIGKILL");
  dispatcher_.dispatch();
}

void World::retire(EngineId id) {
  engines_.at(id).retiring = true;
  dispatcher_.retire_engine(id);
}

void World::corrupt(EngineId id) {
  engines_.at(id).loss = dispatcher_.remove_engine(id);
  dispatcher_.distrust(*ledger_);
  for (uint64_t& value : memory_) value = random_();
  dispatcher_.dispatch();
}

std::vector<EngineId> World::serving() const {
  std::vector<EngineId> ids;
  for (const auto& [id, engine] : engines_) {
    if (!engine.loss && !engine.retiring) ids.push_back(id);
  }
  return ids;
}

void World::tick() {
  if (engines_.empty()) return;
  auto& [id, engine] = *std::next(engines_.begin(), draw(static_cast<int>(engines_.size())));
  if (engine.loss) {
    scribble(engine);
    if (draw(8) != 0) return;
    engines_.erase(EngineId{id});
    dispatcher_.dispatch();
  } else if (engine.retiring && dispatcher_.engine_idle(id)) {
    kill(id);
  } else if (const int what = draw(5); what == 0) {
    step(id, engine);
  } else if (what <= 2 && !engine.inbox.empty()) {
    deliver_to(engine);
  } else if (!engine.outbox.empty()) {
    deliver_from(id, engine);
  }
}

bool World::settle() {
  for (int ticks = 0; ticks < 200'000; ++ticks) {
    if (serving().empty()) add_engine();
    if (dispatcher_.requests() == 0 && engines_.size() == serving().size()) return true;
    tick();
  }
  return false;
}

void World::deliver_to(Engine& engine) {
  const auto release = [&engine](const auto& matches) {
    Progress progress;
    std::erase_if(engine.running, [&](const auto& entry) {
      if (matches(entry.first)) progress.released.push_back(entry.first);
      return matches(entry.first);
    });
    if (!progress.released.empty()) engine.outbox.emplace_back(progress);
  };
  const Overloaded handle{
      [&](const Parse& parse) {
        const Question& question = questions_.at(parse.request);
        const std::vector<ParsedChoice> choices(question.choices, {question.prompt, question.max_tokens});
        engine.outbox.emplace_back(Parsed{.request = parse.request,
                                          .choices = choices,
                                          .cache_salt = question.salt,
                                          .may_skip_prompts = !question.scores_prompt});
      },
      [&](const Open& open) { EXPECT_TRUE(engine.open.emplace(open.request, open).second); },
      [&](const Run& run) {
        EXPECT_TRUE(engine.running.emplace(run.sequence, Running{run}).second);
        const Question& question = questions_.at(run.sequence.request);
        const bool scores =
            question.scores_prompt &&
            engine.open.at(run.sequence.request).choices.at(run.sequence.choice).tokens == question.prompt;
        EXPECT_FALSE(scores && (run.computed > 0 || run.copy_from >= 0));
      },
      [&](const Grant& grant) {
        if (!engine.running.contains(grant.sequence)) return;
        std::ranges::copy(grant.pages, std::back_inserter(engine.running.at(grant.sequence).lease.pages));
      },
      [&](const Pause& pause) { release([&](SequenceId id) { return id == pause.sequence; }); },
      [&](const Close& close) {
        release([&](SequenceId id) { return id.request == close.request; });
        engine.open.erase(close.request);
      },
      [](const auto&) { ADD_FAILURE(); },
  };
  std::visit(handle, engine.inbox.front());
  engine.inbox.pop_front();
}

void World::deliver_from(EngineId id, Engine& engine) {
  const Overloaded handle{[&](const Parsed& parsed) { dispatcher_.receive(id, parsed); },
                          [&](const Progress& progress) { dispatcher_.receive(id, progress); },
                          [](const auto&) { ADD_FAILURE(); }};
  std::visit(handle, engine.outbox.front());
  engine.outbox.pop_front();
}

void World::step(EngineId id, Engine& engine) {
  Progress progress;
  for (auto& [sequence, running] : engine.running) {
    if (advance(engine, running, progress)) continue;
    ++crashes_;
    kill(id, Cause::kOwnFault);
    return;
  }
  for (const SequenceId sequence : progress.released) engine.running.erase(sequence);
  if (!progress.advances.empty()) engine.outbox.emplace_back(progress);
}

// False if the engine crashes.
bool World::advance(Engine& engine, Running& running, Progress& progress) {
  Run& lease = running.lease;
  const Question& question = questions_.at(lease.sequence.request);
  std::vector<ChoiceJournal>& choices = engine.open.at(lease.sequence.request).choices;
  std::vector<int32_t>& tokens = choices.at(lease.sequence.choice).tokens;
  const auto end = std::min<int32_t>({lease.computed + 6, static_cast<int32_t>(tokens.size()),
                                      static_cast<int32_t>(lease.pages.size()) * kPageTokens});
  if (end == lease.computed) return true;
  if (question.poisonous && end > std::ssize(question.prompt)) return false;
  if (lease.copy_from >= 0 && !std::exchange(running.copied, true)) {
    std::copy_n(&memory_[lease.copy_from * kPageTokens], kPageTokens,
                &slot(lease, lease.computed / kPageTokens * kPageTokens));
  }
  for (; lease.computed < end; ++lease.computed, ++computed_tokens_) {
    slot(lease, lease.computed) =
        mix(lease.computed == 0 ? 0 : slot(lease, lease.computed - 1), tokens[lease.computed]);
  }
  Advance& report = progress.advances.emplace_back(Advance{.sequence = lease.sequence, .computed = end});
  if (end < std::ssize(tokens)) return true;

  uint64_t read = 0;
  for (int32_t position = 0; position < end; ++position) read = mix(read, slot(lease, position));
  tokens.push_back(report.token = next_token(read, lease.sequence.choice));
  const auto finished = [&question](const ChoiceJournal& choice) {
    return std::ssize(choice.tokens) == choice.prompt_tokens + question.max_tokens;
  };
  report.finished = finished(choices[lease.sequence.choice]);
  if (report.finished) progress.released.push_back(lease.sequence);
  const std::string bytes{static_cast<char>(lease.sequence.choice), static_cast<char>(report.token)};
  progress.outputs.push_back({lease.sequence.request, bytes, std::ranges::all_of(choices, finished)});
  return true;
}

void World::scribble(Engine& engine) {
  for (auto& [sequence, running] : engine.running) {
    const Run& lease = running.lease;
    const bool copy_due = lease.copy_from >= 0 && !running.copied;
    const int32_t first = copy_due ? lease.computed / kPageTokens * kPageTokens : lease.computed;
    for (int32_t position = first; position < std::ssize(lease.pages) * kPageTokens; ++position)
      slot(lease, position) = random_();
  }
}

uint64_t& World::slot(const Run& lease, int32_t position) {
  return memory_.at(lease.pages.at(position / kPageTokens) * kPageTokens + position % kPageTokens);
}

}  // namespace stoker::simulation
