// Plays a supervisor that sends its orders at random, and checks the engine against one request at a time.

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "base/format.h"
#include "tests/worker/api/byte_model.h"
#include "tests/worker/engine/tiny_backend.h"
#include "worker/engine/engine.h"

namespace stoker {
namespace {

constexpr BackendLimits kSmallLimits{.max_sequences = 3, .max_step_tokens = 24, .max_context = 512};
constexpr int32_t kPageTokens = KvLayout::kPageTokens;
constexpr int kRequests = 6;

Open random_request(const ServedModel& model, std::mt19937& random, uint64_t id) {
  std::string prompt(1 + random() % 100, ' ');
  for (char& letter : prompt) letter = static_cast<char>('a' + random() % 26);
  std::string body = formatted(R"({{"prompt": "{}", "n": {}, "max_tokens": {}, "seed": {}, "logprobs": 1)", prompt,
                               1 + random() % 2, 1 + random() % 40, random());
  for (const char* option :
       {R"("temperature": 0)", R"("frequency_penalty": 1, "repetition_penalty": 1.5)", R"("logit_bias": {"256": 3})",
        R"("top_k": 9)", R"("echo": true)", R"("response_format": {"type": "json_object"})"}) {
    if (random() % 3 == 0) body += std::string(",") + option;
  }
  Open open = byte_model::open(byte_model::parse(model, byte_model::kCompletion, body + "}"));
  open.request = id;
  return open;
}

// The body from a plain loop: one choice after another, one token in each step.
std::string plain_answer(const ServedModel& model, const Open& request) {
  TinyBackend backend(kSmallLimits);
  ResponseWriter writer(model.tokenizer, request);
  const SamplingRule& rule = writer.plan().sampling;
  const std::vector<int32_t> pages = {2, 3, 4};
  std::string body;
  for (const Choice& choice : writer.choices()) {
    const uint64_t seed = writer.plan().choices[choice.index()].seed;
    std::vector<Sample> prompt_scores;
    for (int32_t position = 0; !choice.finished(); ++position) {
      const Penalties penalties(rule, choice.prompt(), choice.tokens().subspan(choice.prompt().size()));
      BatchEntry entry{
          .position = position, .count = 1, .tokens = choice.tokens().subspan(position, 1), .pages = pages};
      std::optional<GrammarState> grammar;
      if (position + 1 < std::ssize(choice.tokens())) {
        entry.scored = choice.tokens().subspan(position + 1, 1);
        entry.scored_top_logprobs = rule.top_logprobs;
      } else {
        if (const std::string& source = writer.plan().grammar; !source.empty()) {
          grammar.emplace(model.grammars.compile(source), choice.tokens().subspan(choice.prompt().size()));
          entry.mask = [&] { return grammar->allowed_tokens(); };
        }
        entry.sampling = {seed, rule.temperature, rule.top_p, rule.min_p, rule.top_k, rule.top_logprobs};
        entry.adjustments = penalties.adjustments();
      }
      backend.submit({&entry, 1});
      const Sample sample = backend.collect().front();
      if (entry.sampling) {
        body += writer.add(choice.index(), sample, prompt_scores).bytes;
      } else {
        prompt_scores.push_back(sample);
      }
    }
  }
  return body;
}

class RandomSupervisor {
 public:
  RandomSupervisor(const ServedModel& model, uint32_t seed, bool two_lanes)
      : model_(model), random_(seed), two_lanes_(two_lanes) {
    backend_.finished = [this] { return random_() % 2 == 0; };
    prefill_lane_.finished = [this] { return random_() % 8 == 0; };
    for (int32_t page = kReservedPages; page < TinyBackend::kPages; ++page) free_page(page);
    for (uint64_t id = 0; id < kRequests; ++id) {
      const Open open = random_request(model, random_, id);
      requests_.push_back({.journal = open, .expected = plain_answer(model, open)});
      for (int32_t choice = 0; choice < std::ssize(open.choices); ++choice) sequences_[{id, choice}];
    }
    replace_engine();
  }

  // Returns how many requests were answered in full.
  int play() {
    const auto has_work = [this](const auto& entry) {
      return entry.second.running || !requests_[entry.first.request].over;
    };
    while (std::ranges::any_of(sequences_, has_work) && !testing::Test::HasFailure()) {
      auto& [id, sequence] = *std::next(sequences_.begin(), static_cast<int>(random_() % sequences_.size()));
      order(id, sequence);
    }
    EXPECT_FALSE(engine_->advance());
    while (!free_pages_.empty()) lease_page();
    return answered_;
  }

 private:
  struct Request {
    Open journal;
    std::string expected;
    bool over = false;
  };

  struct Sequence {
    std::vector<int32_t> pages;
    int32_t computed = 0;
    bool running = false;
    bool finished = false;
  };

  void order(const SequenceId& id, Sequence& sequence) {
    const auto dice = random_() % 1000;
    if (dice < 250) {
      if (!sequence.running && !sequence.finished && !requests_[id.request].over) run(id, sequence);
    } else if (dice < 500) {
      grant(id, sequence);
    } else if (dice < 600) {
      engine_->handle(Pause{id});
    } else if (dice < 603) {
      engine_->handle(Close{id.request});
      requests_[id.request].over = true;
    } else if (dice < 610) {
      replace_engine();
    } else if (const std::optional<Progress> progress = engine_->advance()) {
      take(*progress);
    }
  }

  // In place, on a copy of the last page, or from the start as after a pre-emption.
  void run(const SequenceId& id, Sequence& sequence) {
    const auto way = random_() % 8;
    const Open& open = requests_[id.request].journal;
    const ChoiceJournal& choice = open.choices[id.choice];
    if (way == 0 || (decode_plan(open.plan).scores_prompts() && std::ssize(choice.tokens) == choice.prompt_tokens)) {
      for (const int32_t page : std::exchange(sequence.pages, {})) free_page(page);
      sequence.computed = 0;
    }
    Run run{.sequence = id, .computed = sequence.computed};
    if (way > 4 && sequence.computed % kPageTokens != 0) {
      run.copy_from = std::exchange(sequence.pages[sequence.computed / kPageTokens], lease_page());
    }
    run.pages = sequence.pages;
    engine_->handle(run);
    sequence.running = true;
    if (run.copy_from < 0) return;
    for (TinyBackend* lane : {&backend_, &prefill_lane_}) lane->synchronize();
    free_page(run.copy_from);
  }

  void grant(const SequenceId& id, Sequence& sequence) {
    if (!sequence.running || std::ssize(sequence.pages) * kPageTokens > sequence.computed + 8) return;
    sequence.pages.push_back(lease_page());
    engine_->handle(Grant{id, {sequence.pages.back()}});
  }

  // As after a death: steps in flight write their pages, and their results are lost.
  void replace_engine() {
    for (TinyBackend* lane : {&backend_, &prefill_lane_}) {
      while (lane->steps_in_flight() > 0) lane->collect();
    }
    engine_.emplace(model_, backend_, kSmallLimits, 1 + static_cast<int>(random_() % 4 != 0),
                    two_lanes_ ? &prefill_lane_ : nullptr);
    for (auto& [id, sequence] : sequences_) sequence.running = false;
    for (const Request& request : requests_) {
      if (!request.over) engine_->handle(request.journal);
    }
  }

  void take(const Progress& progress) {
    for (const Advance& advance : progress.advances) journal(advance);
    for (const Output& output : progress.outputs) {
      Request& request = requests_[output.request];
      EXPECT_TRUE(output.last);
      EXPECT_EQ(output.bytes, request.expected);
      request.over = true;
      ++answered_;
    }
    for (const SequenceId& id : progress.released) {
      Sequence& sequence = sequences_.at(id);
      EXPECT_TRUE(std::exchange(sequence.running, false)) << "released twice";
      for (const int32_t page : sequence.pages)
        EXPECT_FALSE(backend_.uses(page) || prefill_lane_.uses(page)) << "released too early";
    }
  }

  void journal(const Advance& advance) {
    Request& request = requests_[advance.sequence.request];
    Sequence& sequence = sequences_.at(advance.sequence);
    EXPECT_TRUE(sequence.running && !sequence.finished && !request.over);
    EXPECT_GT(advance.computed, std::exchange(sequence.computed, advance.computed));
    sequence.finished = advance.finished;
    if (advance.token < 0) return;
    ChoiceJournal& choice = request.journal.choices[advance.sequence.choice];
    EXPECT_EQ(advance.computed, std::ssize(choice.tokens));
    choice.tokens.push_back(advance.token);
    choice.records += advance.record;
  }

  // A free page is full of NaNs, so that reading it shows as well as writing it.
  void free_page(int32_t page) {
    std::memset(backend_.page(page).data(), 0xFF, backend_.page(page).size());
    free_pages_.push_back(page);
  }

  int32_t lease_page() {
    const int32_t page = free_pages_.at(0);
    free_pages_.pop_front();
    const std::span bytes = backend_.page(page);
    EXPECT_EQ(std::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size()).find_first_not_of('\xFF'),
              std::string_view::npos)
        << "page " << page << " was written while it was free";
    return page;
  }

  const ServedModel& model_;
  std::mt19937 random_;
  bool two_lanes_;
  TinyBackend backend_{two_lanes_ ? decode_lane_limits(kSmallLimits) : kSmallLimits};
  TinyBackend prefill_lane_{kSmallLimits, &backend_};
  std::optional<Engine> engine_;
  std::vector<Request> requests_;
  std::map<SequenceId, Sequence> sequences_;
  std::deque<int32_t> free_pages_;
  int answered_ = 0;
};

void play_seeds(bool two_lanes) {
  constexpr int kSeeds = 20;
  const ServedModel model = byte_model::make();
  int answered = 0;
  for (uint32_t seed = 0; seed < kSeeds && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(formatted("seed {}", seed));
    answered += RandomSupervisor(model, seed, two_lanes).play();
  }
  EXPECT_GT(answered, kSeeds * kRequests / 2);  // the others were closed
}

TEST(RandomOrders, GiveTheAnswersOfOneRequestAtATime) { play_seeds(false); }
TEST(RandomOrders, GiveTheSameAnswersWithAPrefillLane) { play_seeds(true); }

}  // namespace
}  // namespace stoker
