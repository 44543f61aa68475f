#include "worker/backends/background_submit.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <latch>

#include "base/error.h"
#include "tests/worker/engine/tiny_backend.h"

namespace stoker {
namespace {

constexpr BackendLimits kOneShortStep{.max_sequences = 1, .max_step_tokens = 8, .max_context = 64};

// Reads a step only once the gate is open.
class GatedBackend : public TinyBackend {
 public:
  explicit GatedBackend(const std::latch& gate) : TinyBackend(kOneShortStep), gate_(gate) {}

  void submit(std::span<const BatchEntry> batch) override {
    gate_.wait();
    TinyBackend::submit(batch);
  }

 private:
  const std::latch& gate_;
};

TEST(BackgroundSubmit, ReturnsBeforeTheStepIsReadAndKeepsItsInputs) {
  std::vector<int32_t> tokens{5, 6, 7};
  std::vector<int32_t> pages{2};
  std::vector<LogitAdjustment> adjustments{{.token = 9, .bias = 100}};
  BatchEntry entry{
      .count = 3, .tokens = tokens, .pages = pages, .sampling = SamplingParams{}, .adjustments = adjustments};
  TinyBackend direct(kOneShortStep);
  direct.submit({&entry, 1});
  const Sample expected = direct.collect().front();

  std::latch gate(1);
  const std::unique_ptr<Backend> backend = submit_in_background(std::make_unique<GatedBackend>(gate));
  backend->submit({&entry, 1});
  EXPECT_FALSE(backend->ready());
  std::ranges::fill(tokens, -1);
  pages.front() = -1;
  adjustments.front().token = -1;
  entry = {};
  gate.count_down();

  EXPECT_EQ(backend->collect().front().chosen.token, expected.chosen.token);
  EXPECT_EQ(backend->logits(0), direct.logits(0));
}

TEST(BackgroundSubmit, ARefusedStepIsThrownByTheNextCall) {
  const std::unique_ptr<Backend> backend = submit_in_background(std::make_unique<TinyBackend>(kOneShortStep));
  const BatchEntry without_pages{.count = 3};
  backend->submit({&without_pages, 1});
  EXPECT_THROW(backend->synchronize(), Error);
}

}  // namespace
}  // namespace stoker
