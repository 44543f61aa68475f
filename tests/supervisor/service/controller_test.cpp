#include <gtest/gtest.h>

#include <cstdlib>

#include "supervisor/service/state.h"
#include "tests/supervisor/service/simulation.h"

namespace stoker {
namespace {

using namespace std::chrono_literals;

ServiceState serving(int replicas) {
  return {.phase = Phase::kRunning,
          .wanted = {.running = true, .replicas = replicas},
          .seen = {.in_place = {{Instance::Role::kActive, replicas}}, .has_reference = true}};
}

// STOKER_TEST_SEEDS asks for another number of seeds.
TEST(Controller, KeepsItsPromisesWhateverComesAtAnyWait) {
  const char* asked = std::getenv("STOKER_TEST_SEEDS");
  const int seeds = asked == nullptr ? 1000 : std::stoi(asked);
  SimulationResult result;
  for (int seed = 0; seed < seeds; ++seed) {
    testing::internal::CaptureStderr();
    simulate_controller(seed, result);
    const std::string log = testing::internal::GetCapturedStderr();
    ASSERT_EQ(result.broken_promise, "") << "seed " << seed << "\n" << log;
    ASSERT_EQ(log.find("cannot follow"), std::string::npos) << "seed " << seed << "\n" << log;
  }
  EXPECT_EQ(result.phases.size(), static_cast<size_t>(Phase::kFailed) + 1);
  for (const char* command :
       {"start", "scale", "restart", "restore", "reload", "park", "wake", "migrate", "snapshot", "request"}) {
    EXPECT_GT(result.successes[command], seeds / 10) << command;
    EXPECT_GT(result.failures[command], 0) << command;
  }
}

TEST(Controller, AnIllegalTransitionIsAnError) {
  ServiceState state;
  EXPECT_THROW(enter(state, Phase::kRunning), std::logic_error);
  EXPECT_EQ(state.phase, Phase::kStopped);
}

TEST(Decide, ARolloutPassesACommandThatWaitsForTheWorkerToServe) {
  ServiceState state = serving(1);
  state.seen.in_place.clear();
  state.wanted.commands = {{.activity = Activity::kParking}, {.activity = Activity::kRollingOut}};
  const Step step = decide(state, {}, {});
  EXPECT_EQ(step.kind, Step::Kind::kBeginCommand);
  EXPECT_EQ(step.command, 1);
}

TEST(Decide, ASpareThatHasFailedIsTriedAgainWhenItsTimeHasCome) {
  ServiceState state = serving(1);
  const Instant due(1h);
  state.upkeep_failures[Upkeep::kStandby] = {.in_a_row = 100, .retry_at = due};
  EXPECT_EQ(decide(state, {.standby = 1}, due - 1s).until, due);
  EXPECT_EQ(decide(state, {.standby = 1}, due).kind, Step::Kind::kUpkeep);
}

}  // namespace
}  // namespace stoker
