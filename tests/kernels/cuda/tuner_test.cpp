#include "kernels/cuda/gemm/tuner.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "kernels/cuda/support/probes.h"
#include "tests/kernels/cuda/problem.h"

namespace stoker::cuda {
namespace {

using TunerTest = testing::GpuTest;

TEST_F(TunerTest, SpotCheckCatchesUnwrittenOutput) {
  const Problem problem({256, 1024, Finish::kAdd, 4}, false);
  const auto is_wrong = [&](const Projection* computed) {
    const auto wrong = to_device(std::vector<uint8_t>{0});
    fill_random(problem.before.device.data(), problem.before.device.size(), 1, problem.stream);
    if (computed != nullptr) problem.projector.run(*computed, problem.methods().front(), problem.stream);
    spot_check(problem.projection, reinterpret_cast<bool*>(wrong.data()), problem.stream);
    return to_host(wrong).front() != 0;
  };
  Projection last_row_missing = problem.projection;
  --last_row_missing.shape.rows;
  EXPECT_FALSE(is_wrong(&problem.projection));
  EXPECT_TRUE(is_wrong(&last_row_missing));
  EXPECT_TRUE(is_wrong(nullptr));
}

TEST_F(TunerTest, AcceptsEveryCandidateWhereSumsCancelWhatTheyAreAddedTo) {
  const Problem problem({128, 384, Finish::kAdd, 256}, false);
  Tuner tuner(problem.projector, problem.stream);
  for (const float deviation : {0.0F, 0.003F, 0.01F, 0.02F, 0.03F}) {
    fill_random(problem.weights.device.data(), problem.weights.device.size(), deviation, problem.stream);
    for (const Method& method : problem.projector.candidates(problem.shape)) {
      EXPECT_NO_THROW(tuner.fastest({&problem.projection, 1}, {&method, 1})) << deviation;
    }
  }
}

TEST_F(TunerTest, TheLibrarysGuessesBelongToItsFamilies) {
  const Problem problem({1024, 1024, Finish::kStore, 128}, false);
  const std::vector<LtFamily> families = problem.projector.families(problem.shape);
  for (const Method& method : problem.projector.candidates(problem.shape)) {
    if (!std::holds_alternative<LtAlgorithm>(method)) continue;
    const auto family = std::ranges::find(families, std::get<LtAlgorithm>(method).id, &LtFamily::id);
    ASSERT_NE(family, families.end()) << format_method(method) << " is in none of " << families.size();
    EXPECT_EQ(std::ranges::count(family->tiles, std::get<LtAlgorithm>(method).tile), 1)
        << format_method(method) << ", of tiles " << ::testing::PrintToString(family->tiles);
  }
}

TEST_F(TunerTest, ChoosesACandidateAndRefusesNone) {
  const Problem problem({256, 256, Finish::kSwiGlu, 2}, true);
  const std::vector<Method> candidates = problem.methods();
  Tuner tuner(problem.projector, problem.stream);
  EXPECT_EQ(std::ranges::count(candidates, tuner.fastest({&problem.projection, 1}, candidates)), 1);
  EXPECT_THROW(tuner.fastest({&problem.projection, 1}, {}), std::runtime_error);
  EXPECT_FALSE(problem.projector.supports(problem.shape, SkinnyVariant{99}));
  EXPECT_FALSE(problem.projector.supports(problem.shape, LtAlgorithm{.id = 9999}));
}

}  // namespace
}  // namespace stoker::cuda
