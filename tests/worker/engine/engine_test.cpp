#include "worker/engine/engine.h"

#include <gtest/gtest.h>

#include <cstring>

#include "base/error.h"
#include "base/units.h"
#include "tests/worker/api/byte_model.h"
#include "tests/worker/engine/tiny_backend.h"
#include "tools/bench/decode/token_gaps.h"
#include "worker/engine/canary.h"
#include "worker/engine/kv_size.h"

namespace stoker {
namespace {

using Steps = std::vector<std::vector<TinyBackend::Share>>;

constexpr BackendLimits kLimits{.max_sequences = 4, .max_step_tokens = 32, .max_context = 512};

class EngineTest : public testing::Test {
 protected:
  explicit EngineTest(bool two_lanes = false, const BackendLimits& limits = kLimits)
      : backend(limits),
        engine(model, backend, limits, Backend::kMaxStepsInFlight, two_lanes ? &prefill_lane : nullptr) {}

  void start(uint64_t request, size_t prompt_tokens, int32_t max_tokens, std::vector<int32_t> pages,
             const std::string& more = "", int32_t computed = 0) {
    const std::string body = formatted(R"({{"prompt": "{}", "max_tokens": {}, "ignore_eos": true {}}})",
                                       std::string(prompt_tokens, 'x'), max_tokens, more);
    Open open = byte_model::open(byte_model::parse(model, byte_model::kCompletion, body));
    open.request = request;
    engine.handle(open);
    engine.handle(stoker::Run{.sequence = {request, 0}, .computed = computed, .pages = std::move(pages)});
  }

  void run_until_idle() {
    while (engine.advance()) {
    }
  }

  ServedModel model = byte_model::make();
  TinyBackend backend;
  TinyBackend prefill_lane{kLimits, &backend};
  Engine engine;
};

TEST_F(EngineTest, ChunksAreCountedFromWhatIsComputed) {
  start(1, 100, 3, {2, 3}, "", /*computed=*/32);
  run_until_idle();
  EXPECT_EQ(backend.steps(), (Steps{{{32, 32}}, {{64, 32}}, {{96, 4}}, {{100, 1}}, {{101, 1}}}));
}

TEST_F(EngineTest, DecodesComeBeforeAnOlderPrompt) {
  start(1, 70, 1, {2, 3});
  start(2, 1, 2, {4});
  run_until_idle();
  EXPECT_EQ(backend.steps(), (Steps{{{0, 1}, {0, 31}}, {{1, 1}, {31, 31}}, {{62, 8}}}));
}

TEST_F(EngineTest, NothingIsQueuedBehindAFirstTokenAndOneStepBehindLaterOnes) {
  start(1, 4, 9, {2});
  EXPECT_NE(engine.advance()->advances.at(0).token, -1);
  EXPECT_EQ(backend.steps_in_flight(), 0);
  engine.advance();
  EXPECT_EQ(backend.steps_in_flight(), 1);
}

class LongStepsTest : public EngineTest {
 protected:
  LongStepsTest() : EngineTest(false, {.max_sequences = 4, .max_step_tokens = 512, .max_context = 512}) {}
};

TEST_F(LongStepsTest, AreFollowedAtOnceEvenIfTheyGiveAFirstToken) {
  start(1, 300, 9, {2, 3, 4, 5, 6});
  start(2, 300, 9, {7, 8, 9, 10, 11});
  EXPECT_NE(engine.advance()->advances.at(0).token, -1);
  EXPECT_EQ(backend.steps(), (Steps{{{0, 300}, {0, 212}}, {{300, 1}, {212, 88}}}));
}

TEST_F(EngineTest, PenaltiesKeepTheBatchTogether) {
  start(1, 1, 3, {2}, R"(, "presence_penalty": 1)");
  start(2, 1, 3, {3});
  run_until_idle();
  EXPECT_EQ(backend.steps(), (Steps{{{0, 1}, {0, 1}}, {{1, 1}, {1, 1}}, {{2, 1}, {2, 1}}}));
}

TEST_F(EngineTest, AStepThatNeededTheLastTokensRunsWhileTheyAreReported) {
  start(1, 1, 4, {2}, R"(, "presence_penalty": 1)");
  for (const size_t submitted : {1, 3, 4, 4}) {
    engine.advance();
    EXPECT_EQ(backend.steps().size(), submitted);
  }
}

TEST_F(EngineTest, ASequenceWithoutPagesWaitsForAGrant) {
  start(1, 64, 3, {2});
  run_until_idle();
  EXPECT_EQ(backend.steps().size(), 2);
  engine.handle(Grant{{1, 0}, {3}});
  EXPECT_EQ(engine.advance()->advances.at(0).computed, 65);
}

TEST_F(EngineTest, ARunThatCrossedItsRequestsEndIsReleased) {
  engine.handle(stoker::Run{.sequence = {1, 0}, .pages = {2}});
  EXPECT_EQ(engine.advance()->released, (std::vector<SequenceId>{{1, 0}}));
  EXPECT_FALSE(engine.advance());
}

TEST_F(EngineTest, LogitsThatAreNotFiniteAreAnError) {
  std::memset(backend.page(2).data(), 0xFF, backend.page(2).size());
  start(1, 9, 1, {2}, "", /*computed=*/8);
  EXPECT_THROW(engine.advance(), Error);
}

TEST_F(EngineTest, TheCanaryRepeatsUntilAWeightChanges) {
  const std::string answer = run_canary(backend, kLimits, model.vocab);
  EXPECT_EQ(backend.steps(), (Steps{{{0, 24}}, {{24, 1}}}));
  EXPECT_EQ(run_canary(backend, kLimits, model.vocab), answer);
  std::memset(&backend.weights()[backend.weights().size() / 2], 0, 256);
  EXPECT_NE(run_canary(backend, kLimits, model.vocab), answer);
}

class LanesTest : public EngineTest {
 protected:
  LanesTest() : EngineTest(/*two_lanes=*/true) {}

  // One stream, and a prompt whose first step does not finish.
  void stall_a_prompt() {
    prefill_lane.finished = [] { return false; };
    start(1, 1, 60, {2});
    start(2, 70, 2, {3, 4});
    engine.advance();
  }
};

TEST_F(LanesTest, AStreamGoesOnWhileAPrefillStepRuns) {
  stall_a_prompt();
  for (int32_t computed = 2; computed < 20; ++computed) {
    const Progress progress = engine.advance().value();
    ASSERT_EQ(progress.advances.size(), 1);
    EXPECT_EQ(progress.advances[0].computed, computed);
  }
  EXPECT_EQ(prefill_lane.steps(), (Steps{{{0, 32}}}));
}

TEST_F(LanesTest, PagesAreReleasedOnlyAfterThePrefillStepThatWritesThem) {
  stall_a_prompt();
  engine.handle(Close{2});
  for (int step = 0; step < 5; ++step) EXPECT_TRUE(engine.advance()->released.empty());
  prefill_lane.finished = [] { return true; };
  const Progress progress = engine.advance().value();
  EXPECT_TRUE(progress.advances.empty());
  EXPECT_EQ(progress.released, (std::vector<SequenceId>{{2, 0}}));
}

TEST_F(LanesTest, ALastLoneTokenOfAPromptIsDecodedAsASuccessorWouldDecodeIt) {
  start(1, 65, 2, {2, 3});
  run_until_idle();
  EXPECT_EQ(prefill_lane.steps(), (Steps{{{0, 32}}, {{32, 32}}}));
  EXPECT_EQ(backend.steps(), (Steps{{{64, 1}}, {{65, 1}}}));
}

TEST_F(LanesTest, TheCanaryUsesBothLanes) {
  const std::string answer = run_canary(backend, kLimits, model.vocab, &prefill_lane);
  EXPECT_EQ(prefill_lane.steps(), (Steps{{{0, 24}}}));
  EXPECT_EQ(backend.steps(), (Steps{{{24, 1}}}));
  EXPECT_EQ(run_canary(backend, kLimits, model.vocab), answer);
}

TEST_F(LanesTest, TheGapBenchmarkRunsItsWholeLoadAndLeavesNothing) {
  const bench::GapLoad load{
      .stream_pages = {{2}, {3}}, .stream_context = 5, .prompt_pages = {4, 5}, .prompt_tokens = 70, .prompts = 2};
  Scheduler scheduler(backend, kLimits, Backend::kMaxStepsInFlight, &prefill_lane);
  const bench::TokenGaps gaps = bench::measure_token_gaps(scheduler, load);
  EXPECT_EQ(prefill_lane.steps(), (Steps{{{0, 32}}, {{32, 32}}, {{64, 6}}, {{0, 32}}, {{32, 32}}, {{64, 6}}}));
  EXPECT_EQ(backend.steps().at(3), (Steps::value_type{{8, 1}, {8, 1}}));
  EXPECT_GT(gaps.median_ms, 0);
  EXPECT_FALSE(scheduler.submit());

  prefill_lane.finished = [] { return false; };
  EXPECT_THROW(bench::measure_token_gaps(scheduler, load), Error) << "the streams ran out of pages";
}

TEST(Penalties, RepetitionCountsThePromptAndTheOthersDoNot) {
  const SamplingRule rule{
      .presence_penalty = 1, .frequency_penalty = 0.25F, .repetition_penalty = 2, .biases = {{7, 5}, {9, 3}}};
  Penalties penalties(rule, std::vector{8, 8}, std::vector{7});
  penalties.add_generated(7);
  std::string described;
  for (const auto& [token, repetition, bias] : penalties.adjustments()) {
    described += formatted("{}: /{} {:+}; ", token, repetition, bias);
  }
  EXPECT_EQ(described, "7: /2 +3.5; 9: /1 +3; 8: /2 +0; ");
}

TEST(KvSize, FollowsTheSetupOrElseTheRoom) {
  const auto pages = [](const EngineSetup& setup, uint64_t room_bytes) {
    return kv_region_bytes(setup, kMiB, room_bytes) / kMiB;
  };
  EngineSetup setup{.device = "cuda:0", .max_context = 6400, .max_sequences = 100, .kv_shares = 2};
  EXPECT_EQ(pages(setup, 1000 * kMiB), 450);
  EXPECT_EQ(pages(setup, 100 * kGiB), kReservedPages + 10001);
  EXPECT_EQ(context_of_kv_region(setup, kMiB, kGiB), 6400);
  EXPECT_EQ(context_of_kv_region(setup, kMiB, pages(setup, 0) * kMiB), 64);
  setup.device = "cpu";
  EXPECT_EQ(pages(setup, 100 * kGiB), 4096);
  setup.kv_bytes = 10 * kMiB + 1;
  EXPECT_EQ(pages(setup, 0), kReservedPages + 10);
  setup.kv_bytes = kMiB;
  EXPECT_THROW(pages(setup, kGiB), Error);
}

}  // namespace
}  // namespace stoker
