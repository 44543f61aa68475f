#include <gtest/gtest.h>

#include "supervisor/policy/routes.h"

namespace stoker {
namespace {

using namespace std::chrono_literals;
using enum Route;
using Routes = std::vector<Route>;

TEST(Routes, AConfiguredOrderStandsAndEndsInCold) {
  EXPECT_EQ(order_routes({kSnapshot}, {{kCold, 1ms}, {kSnapshot, 1s}}), (Routes{kSnapshot, kCold}));
  EXPECT_EQ(order_routes({kCold, kParked}, {}), (Routes{kCold, kParked}));
}

TEST(Routes, MeasuredOnesChangePlacesAndTheRestKeepTheirs) {
  EXPECT_EQ(order_routes({}, {}), (Routes{kStandby, kParked, kSnapshot, kCold}));
  EXPECT_EQ(order_routes({}, {{kCold, 1ms}}), (Routes{kStandby, kParked, kSnapshot, kCold}));
  EXPECT_EQ(order_routes({}, {{kCold, 1ms}, {kSnapshot, 2ms}}), (Routes{kStandby, kParked, kCold, kSnapshot}));
}

TEST(Backoff, BeginsWithTheSecondFailureAndDoublesToALimit) {
  EXPECT_EQ(backoff(1, 100ms), 0ms);
  EXPECT_EQ(backoff(2, 100ms), 100ms);
  EXPECT_EQ(backoff(4, 100ms), 400ms);
  EXPECT_EQ(backoff(1'000'000, 100ms), 6400ms);
}

}  // namespace
}  // namespace stoker
