#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <random>
#include <set>

#include "base/error.h"
#include "supervisor/policy/gpu_choice.h"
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
  GpuView view{{gpus[own].uuid}};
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
        EXPECT_EQ(plan_remap(view_of(gpus, from.index), {gpus}, {to}), expected);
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
    const GpuView view = view_on({before}, {before[0].uuid}, seen);
    std::erase_if(pool, [&view](const Gpu& gpu) { return gpu.uuid == view.own.front(); });
    const std::vector<Gpu> here = draw(4 + random() % 4);

    GpuView after = remapped(view, plan_remap(view, {here}, {here.front()}));
    after.seen.insert(after.seen.end(), after.hidden.begin(), after.hidden.end());
    EXPECT_EQ(after.own.front(), here.front().uuid);
    EXPECT_EQ(std::set(after.seen.begin(), after.seen.end()).size(), before.size());
    for (const std::string& uuid : after.seen) EXPECT_EQ(std::ranges::count(here, uuid, &Gpu::uuid), 1);
  }
}

TEST(Remap, AGpuThatTheProcessCannotSeeOrTooFewAreRefused) {
  const std::vector<Gpu> gpus = host("a", 2);
  EXPECT_THROW(plan_remap({{"a0"}, {"a0"}}, {gpus}, {gpus[1]}), Error);
  EXPECT_THROW(plan_remap(view_of(host("b", 4), 0), {gpus}, {gpus[1]}), Error);
  EXPECT_THROW(plan_remap({{"b0"}, {"b0"}, {"b1", "b2"}}, {gpus}, {gpus[1]}), Error);
}

TEST(Remap, GpusThatAreHiddenAreListedToo) {
  const GpuInventory masked{.gpus = host("a", 2), .hidden = {"a2"}};
  const std::vector<GpuPair> expected{{"a0", "a1"}, {"a1", "a0"}, {"a2", "a2"}};
  EXPECT_EQ(plan_remap(view_on(masked, {"a0"}, {"a0", "a1"}), masked, {masked.gpus[1]}), expected);
}

TEST(Remap, AnOldDriverRestoresOnlyInPlace) {
  const GpuInventory old{.gpus = host("a", 2), .why_no_remap = "too old"};
  EXPECT_TRUE(plan_remap(view_of(old.gpus, 0), old, {old.gpus[0]}).empty());
  EXPECT_THROW(plan_remap(view_of(old.gpus, 0), old, {old.gpus[1]}), Error);
}

TEST(Remap, AnySetGoesToAnyOtherByAPermutationThatLeavesTheRestAlone) {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed): the run must repeat
  const std::vector<Gpu> gpus = host("a", 8);
  for (int round = 0; round < 500; ++round) {
    const size_t count = 2 + random() % 7;
    const auto draw = [&] {
      std::vector<Gpu> some = gpus;
      std::ranges::shuffle(some, random);
      some.resize(count);
      return some;
    };
    const std::vector<Gpu> targets = draw();
    const GpuView view{view_of(draw(), 0).seen, view_of(gpus, 0).seen};
    const std::vector<GpuPair> pairs = plan_remap(view, {gpus}, targets);
    const GpuView after = remapped(view, pairs);
    EXPECT_EQ(after.own, view_of(targets, 0).seen);
    EXPECT_TRUE(std::ranges::is_permutation(after.seen, view.seen));
    for (const GpuPair& pair : pairs) {
      const bool concerned = std::ranges::count(view.own, pair.from) + std::ranges::count(after.own, pair.from) > 0;
      EXPECT_TRUE(concerned || pair.to == pair.from);
    }
  }
  EXPECT_THROW(plan_remap(view_of(gpus, 0), {gpus}, {gpus[0], gpus[1]}), Error);
}

// `free` is in hundredths of a GPU.
std::vector<int> chosen(
    const std::vector<uint64_t>& free, size_t count, size_t turn = 0,
    const std::function<void(std::vector<GpuOffer>&)>& change = [](auto& /*offers*/) {}) {
  std::vector<GpuOffer> offers;
  for (Gpu gpu : host("a", static_cast<int>(free.size()))) {
    gpu.total_bytes = 100;
    offers.push_back({gpu, free[gpu.index]});
  }
  change(offers);
  std::vector<int> indexes;
  for (const Gpu& gpu : choose_gpus(offers, count, turn)) indexes.push_back(gpu.index);
  return indexes;
}

TEST(GpuChoice, TheEmptiestOfOneTypeAreChosenAndEqualOnesInTurn) {
  using Indexes = std::vector<int>;
  EXPECT_EQ(chosen({20, 90, 50, 100}, 2), (Indexes{1, 3}));
  EXPECT_EQ(chosen({99, 100, 98, 100}, 2, 2), (Indexes{2, 3}));
  EXPECT_EQ(chosen({100, 100, 100}, 1, 4), Indexes{1});
  EXPECT_EQ(chosen({100, 60}, 1, 0, [](auto& offers) { offers[0].claims = 1; }), Indexes{1});
  EXPECT_EQ(chosen({50, 100, 60}, 2, 0, [](auto& offers) { offers[1].gpu.name = "L4"; }), (Indexes{0, 2}));
  EXPECT_EQ(chosen({100, 100}, 2, 0, [](auto& offers) { offers[1].gpu.name = "L4"; }), Indexes());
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
