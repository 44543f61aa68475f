#include <gtest/gtest.h>

#include "tests/supervisor/journal/simulation.h"

namespace stoker::simulation {
namespace {

std::vector<int32_t> counting(int32_t length) {
  std::vector<int32_t> tokens(length);
  for (int32_t i = 0; i < length; ++i) tokens[i] = i;
  return tokens;
}

Question random_question(World& world) {
  Question question{.prompt = counting(1 + world.draw(20)),
                    .max_tokens = 1 + world.draw(24),
                    .choices = world.draw(4) == 0 ? 3 : 1,
                    .salt = world.draw(4) == 0 ? "tenant" : "",
                    .scores_prompt = world.draw(4) == 0};
  if (world.draw(2) == 0) question.prompt.push_back(world.draw(3));
  return question;
}

void disturb(World& world, std::vector<Asker*>& askers) {
  const std::vector<EngineId> engines = world.serving();
  const EngineId some = engines.empty() ? kNoEngine : engines[world.draw(static_cast<int>(engines.size()))];
  const int what = world.draw(10);
  if (what < 4) {
    askers.push_back(&world.ask(random_question(world)));
  } else if (what == 4 && !askers.empty()) {
    world.hang_up(*askers[world.draw(static_cast<int>(askers.size()))]);
  } else if (engines.empty() || (what == 5 && engines.size() < 3)) {
    world.add_engine(1 + world.draw(6));
  } else if (what == 6) {
    world.retire(some);
  } else if (what == 7) {
    world.kill(some);
  }
}

void expect_right_answers_and_no_leak(World& world) {
  ASSERT_TRUE(world.settle());
  for (const Asker& asker : world.askers()) {
    if (asker.status == 499) continue;
    EXPECT_EQ(asker.status, asker.question.poisonous ? 500 : 200);
    if (asker.status == 200) {
      EXPECT_EQ(asker.tokens, asker.expected());
    }
  }
  EXPECT_EQ(world.ledger().in_use(), 0);
}

void run_until(World& world, const Asker& asker, size_t tokens) {
  while (asker.tokens[0].size() < tokens) world.tick();
}

TEST(Dispatcher, NoOrderOfEventsLosesATokenOrAPage) {
  uint64_t preemptions = 0;
  uint64_t cached_tokens = 0;
  for (uint64_t seed = 0; seed < 150 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    World world(seed, seed % 2 == 0 ? 13 : 60);  // 13 pages are the fewest that hold the longest request
    std::vector<Asker*> askers;
    for (int round = 0; round < 60; ++round) {
      disturb(world, askers);
      for (int ticks = world.draw(60); ticks > 0; --ticks) world.tick();
    }
    expect_right_answers_and_no_leak(world);
    preemptions += world.dispatcher().totals().preemptions;
    cached_tokens += world.dispatcher().totals().cached_tokens;
  }
  EXPECT_GT(preemptions, 0);
  EXPECT_GT(cached_tokens, 0);
}

TEST(Dispatcher, ASuccessorGoesOnFromThePagesInPlace) {
  World world(1, 100);
  const EngineId first = world.add_engine();
  const Asker& asker = world.ask({.prompt = counting(200), .max_tokens = 30});
  run_until(world, asker, 10);
  world.kill(first);
  expect_right_answers_and_no_leak(world);
  EXPECT_LT(world.computed_tokens(), 240);
}

TEST(Dispatcher, AfterCorruptionNothingOldIsRead) {
  World world(2, 100);
  const EngineId first = world.add_engine();
  const Asker& asker = world.ask({.prompt = counting(50), .max_tokens = 30});
  run_until(world, asker, 10);
  world.corrupt(first);
  world.ask({.prompt = counting(50)});
  expect_right_answers_and_no_leak(world);
}

TEST(Dispatcher, ASaltKeepsTenantsApart) {
  World world(3, 100);
  for (const char* salt : {"", "a", "b", "a"}) {
    world.ask({.prompt = counting(4 * kPageTokens + 1), .salt = salt});
    ASSERT_TRUE(world.settle());
  }
  EXPECT_EQ(world.dispatcher().totals().cached_tokens, 4 * kPageTokens);
}

TEST(Dispatcher, ManyChoicesTakeNeitherAllSequencesNorAllPagesFromAnotherRequest) {
  for (const auto& [pages, max_sequences] : {std::pair(1000, 8), std::pair(60, 1000)}) {
    World world(4, pages);
    world.add_engine(max_sequences);
    const Asker& wide = world.ask({.prompt = counting(9), .max_tokens = 200, .choices = 16});
    run_until(world, wide, 5);
    EXPECT_FALSE(wide.tokens[7].empty()) << "alone, it has the whole engine";
    run_until(world, world.ask({.prompt = counting(3), .max_tokens = 4}), 4);
    EXPECT_LT(wide.tokens[0].size(), 100);
    expect_right_answers_and_no_leak(world);
  }
}

TEST(Dispatcher, AnEngineIsToldNotToParseForAClientThatHasLeft) {
  Dispatcher dispatcher;
  std::vector<ToEngine> sent;
  dispatcher.add_engine(1, std::make_shared<PageLedger>(0, 8, kPageTokens), 8,
                        [&sent](const ToEngine& message) { sent.push_back(message); });
  Asker asker;
  const RequestId id = dispatcher.submit({}, asker);
  dispatcher.cancel(id);
  EXPECT_EQ(std::get<Close>(sent.at(1)).request, id);
  EXPECT_TRUE(dispatcher.at_rest());
}

TEST(Dispatcher, OnlyThePoisonousRequestFails) {
  for (uint64_t seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    World world(seed, seed % 2 == 0 ? 13 : 60);
    for (int engines = world.draw(3); engines >= 0; --engines) world.add_engine();
    for (int i = 0; i < 8; ++i) {
      world.ask(i == 3 ? Question{.prompt = counting(9), .max_tokens = 5, .poisonous = true} : random_question(world));
    }
    expect_right_answers_and_no_leak(world);
    EXPECT_EQ(world.crashes(), 4);  // two that put it on trial, and two alone
  }
}

TEST(Dispatcher, KillsCountAgainstARequestOnlyWhileItGetsNoFurther) {
  for (const bool gets_further : {false, true}) {
    World world(1, 60);
    const Asker& asker = world.ask({.prompt = counting(4), .max_tokens = 100});
    for (int kills = 0; kills < 10 && asker.status == 0; ++kills) {
      const EngineId engine = world.add_engine();
      const uint64_t before = world.dispatcher().totals().generated_tokens;
      while (gets_further && world.dispatcher().totals().generated_tokens == before) world.tick();
      world.kill(engine, World::Cause::kSignal);
    }
    world.add_engine();
    ASSERT_TRUE(world.settle());
    EXPECT_EQ(asker.status, gets_further ? 200 : 500);
  }
}

TEST(Dispatcher, SmallBodiesPassLargeOnesWhichGoOneAtATime) {
  Dispatcher dispatcher;
  std::vector<RequestId> sent;
  dispatcher.add_engine(1, std::make_shared<PageLedger>(1, 8, kPageTokens), 8,
                        [&sent](const ToEngine& message) { sent.push_back(std::get<Parse>(message).request); });
  std::array<Asker, 3> askers;
  const RequestId first = dispatcher.submit({.body = std::string(1 << 20, 'x')}, askers[0]);
  const RequestId second = dispatcher.submit({.body = std::string(1 << 20, 'x')}, askers[1]);
  const RequestId small = dispatcher.submit({.body = "x"}, askers[2]);
  EXPECT_EQ(sent, (std::vector{first, small}));
  dispatcher.receive(1, Refused{first, 400});
  EXPECT_EQ(sent, (std::vector{first, small, second}));
}

TEST(Dispatcher, ARequestLargerThanThePoolIsRefusedAndBlocksNoOther) {
  World world(4, 5);
  const Asker& large = world.ask({.prompt = counting(40)});
  const Asker& small = world.ask({.prompt = counting(4)});
  ASSERT_TRUE(world.settle());
  EXPECT_EQ(large.status, 503);
  EXPECT_EQ(small.status, 200);
}

TEST(Dispatcher, ProgressOnASequenceThatIsNotRunningIsAnError) {
  Dispatcher dispatcher;
  dispatcher.add_engine(1, std::make_shared<PageLedger>(0, 4, kPageTokens), 1, [](const ToEngine&) {});
  EXPECT_THROW(dispatcher.receive(1, Progress{.released = {{7, 0}}}), std::runtime_error);
}

}  // namespace
}  // namespace stoker::simulation
