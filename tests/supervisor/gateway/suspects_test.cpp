#include "supervisor/instance/suspects.h"

#include <gtest/gtest.h>

namespace stoker {
namespace {

using namespace std::chrono_literals;

constexpr Digest kRequest{1, 2};
constexpr Instant kStart = Instant() + 24h;

TEST(Suspects, ABystanderIsTriedButNeverConvicted) {
  Suspects suspects;
  suspects.note_death(kRequest, {.instance = 1, .after = 3s}, kStart);
  suspects.note_death(kRequest, {.instance = 1, .after = 3s}, kStart);
  EXPECT_EQ(suspects.trial_time(kRequest, kStart), 0s) << "two copies at one death count once";
  for (int instance = 2; instance < 10; ++instance) suspects.note_death(kRequest, {instance, 1s}, kStart);
  EXPECT_GT(suspects.trial_time(kRequest, kStart), 6s);
  EXPECT_FALSE(suspects.convicted(kRequest, kStart));
  suspects.acquit(kRequest);
  EXPECT_EQ(suspects.trial_time(kRequest, kStart), 0s);
}

TEST(Suspects, ASuspicionOutlastsSlowRecoveriesAndAConvictionLastsAMinute) {
  Suspects suspects;
  Instant now = kStart;
  for (int instance = 1; instance <= 3; ++instance) {
    EXPECT_FALSE(suspects.convicted(kRequest, now));
    suspects.note_death(kRequest, {.instance = instance, .alone = true}, now += 10min);
  }
  EXPECT_TRUE(suspects.convicted(kRequest, now + 59s));
  EXPECT_FALSE(suspects.convicted({1, 3}, now));
  EXPECT_FALSE(suspects.convicted(kRequest, now + 61s));
}

}  // namespace
}  // namespace stoker
