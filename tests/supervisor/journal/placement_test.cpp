#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

#include "base/error.h"
#include "supervisor/policy/remap.h"
#include "supervisor/policy/swap.h"

namespace stoker {
namespace {

using namespace std::chrono_literals;
using Verdict = SwapPlan::Verdict;
using Victims = std::vector<size_t>;

std::vector<Gpu> host(const std::string& name, int count) {
  std::vector<Gpu> gpus;
  gpus.reserve(count);
  for (int i = 0; i < count; ++i) gpus.push_back({.index = i, .uuid = name + std::to_string(i), .name = "H100"});
  return gpus;
}

GpuView view_of(const std::vector<Gpu>& gpus, size_t own) {
  GpuView view{gpus[own].uuid};
  for (const Gpu& gpu : gpus) view.seen.push_back(gpu.uuid);
  return view;
}

TEST(Remap, EveryMoveOnOneHostIsASwapOfTwo) {
  for (const int count : {2, 4, 8}) {
    const std::vector<Gpu> gpus = host("a", count);
    for (const Gpu& from : gpus) {
      for (const Gpu& to : gpus) {
        std::vector<GpuPair> expected;
        for (const Gpu& gpu : from.uuid == to.uuid ? std::vector<Gpu>() : gpus) {
          expected.push_back({gpu.uuid, gpu.uuid == from.uuid ? to.uuid : gpu.uuid == to.uuid ? from.uuid : gpu.uuid});
        }
        EXPECT_EQ(plan_remap(view_of(gpus, from.index), {gpus}, to), expected);
      }
    }
  }
}

TEST(Remap, OnAHostWithSomeOfTheSameGpusEachGetsOneOfItsOwn) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the run must repeat
  for (int round = 0; round < 500; ++round) {
    std::vector<Gpu> pool = host("a", 12);
    const auto draw = [&](size_t count) {
      std::ranges::shuffle(pool, random);
      return std::vector(pool.begin(), pool.begin() + static_cast<ptrdiff_t>(count));
    };
    const std::vector<Gpu> before = draw(1 + random() % 4);
    std::vector<std::string> seen = view_of(before, 0).seen;
    seen.resize(1 + random() % seen.size());
    const GpuView view = view_on({before}, before[0].uuid, seen);
    std::erase_if(pool, [&view](const Gpu& gpu) { return gpu.uuid == view.own; });
    const std::vector<Gpu> here = draw(4 + random() % 4);

    GpuView after = remapped(view, plan_remap(view, {here}, here.front()));
    after.seen.insert(after.seen.end(), after.hidden.begin(), after.hidden.end());
    EXPECT_EQ(after.own, here.front().uuid);
    EXPECT_EQ(std::set(after.seen.begin(), after.seen.end()).size(), before.size());
    for (const std::string& uuid : after.seen) EXPECT_EQ(std::ranges::count(here, uuid, &Gpu::uuid), 1);
  }
}

TEST(Remap, AGpuThatTheProcessCannotSeeOrTooFewAreRefused) {
  const std::vector<Gpu> gpus = host("a", 2);
  EXPECT_THROW(plan_remap({"a0", {"a0"}}, {gpus}, gpus[1]), Error);
  EXPECT_THROW(plan_remap(view_of(host("b", 4), 0), {gpus}, gpus[1]), Error);
  EXPECT_THROW(plan_remap({"b0", {"b0"}, {"b1", "b2"}}, {gpus}, gpus[1]), Error);
}

TEST(Remap, GpusThatAreHiddenAreListedToo) {
  const GpuInventory masked{.gpus = host("a", 2), .hidden = {"a2"}};
  const std::vector<GpuPair> expected{{"a0", "a1"}, {"a1", "a0"}, {"a2", "a2"}};
  EXPECT_EQ(plan_remap(view_on(masked, "a0", {"a0", "a1"}), masked, masked.gpus[1]), expected);
}

TEST(Remap, AnOldDriverRestoresOnlyInPlace) {
  const GpuInventory old{.gpus = host("a", 2), .why_no_remap = "too old"};
  EXPECT_TRUE(plan_remap(view_of(old.gpus, 0), old, old.gpus[0]).empty());
  EXPECT_THROW(plan_remap(view_of(old.gpus, 0), old, old.gpus[1]), Error);
}

constexpr Instant kNow = Instant() + 1h;

Occupant idle_for(Duration time, uint64_t bytes = 10) {
  return {.bytes = bytes, .awake_since = kNow - time, .last_used = kNow - time};
}

TEST(Swap, TheLeastRecentlyUsedGoFirstAndNoMoreThanNeeded) {
  const std::vector occupants{idle_for(2s), idle_for(9s, 1), idle_for(5s), idle_for(1s)};
  EXPECT_EQ(plan_swap(1, occupants, kNow).victims, Victims{1});
  EXPECT_EQ(plan_swap(10, occupants, kNow).victims, Victims{2});
  EXPECT_EQ(plan_swap(21, occupants, kNow).victims, (Victims{1, 2, 0}));
  EXPECT_EQ(plan_swap(31, occupants, kNow).verdict, Verdict::kPark);
  EXPECT_EQ(plan_swap(32, occupants, kNow).verdict, Verdict::kImpossible);
}

TEST(Swap, APinnedOneNeverGoesAndABusyOneLast) {
  std::vector occupants{idle_for(9s), idle_for(8s), idle_for(1s)};
  occupants[0].pinned = true;
  occupants[1].busy = true;
  EXPECT_EQ(plan_swap(10, occupants, kNow).victims, Victims{2});
  EXPECT_EQ(plan_swap(21, occupants, kNow).verdict, Verdict::kImpossible);
  occupants[1].settled = false;
  EXPECT_EQ(plan_swap(20, occupants, kNow).verdict, Verdict::kUnsettled);
}

TEST(Swap, OneInDemandKeepsItsTurnAndNoLonger) {
  std::vector occupants{
      Occupant{.bytes = 1, .busy = true, .awake_since = kNow, .last_used = kNow, .swap_time = 1600ms}};
  EXPECT_EQ(plan_swap(1, occupants, kNow + 6s).verdict, Verdict::kTooSoon);
  EXPECT_EQ(plan_swap(1, occupants, kNow + 7s).verdict, Verdict::kPark);
  occupants[0].busy = false;
  EXPECT_EQ(plan_swap(1, occupants, kNow + 90ms).verdict, Verdict::kTooSoon);
  EXPECT_EQ(plan_swap(1, occupants, kNow + 110ms).verdict, Verdict::kPark);
}

}  // namespace
}  // namespace stoker
