#include "supervisor/journal/page_ledger.h"

#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>

namespace stoker {
namespace {

PageRefs published(const std::shared_ptr<PageLedger>& ledger, const std::string& key) {
  PageRefs refs(ledger);
  EXPECT_TRUE(refs.lease(1));
  ledger->publish(refs.pages()[0], key);
  return refs;
}

TEST(PageLedger, EvictsTheLeastRecentlyUsed) {
  const auto ledger = std::make_shared<PageLedger>(0, 3, 4);
  for (const char* key : {"a", "b", "c"}) published(ledger, key);
  PageRefs(ledger).share(ledger->find("a")->page);
  published(ledger, "d");
  EXPECT_TRUE(ledger->find("a") && !ledger->find("b") && ledger->find("c") && ledger->find("d"));
}

TEST(PageLedger, ShrinksToTheMostRecentlyUsedAndWhatIsHeld) {
  const auto ledger = std::make_shared<PageLedger>(0, 5, 4);
  const PageRefs held = published(ledger, "held");
  for (const char* key : {"a", "b", "c"}) published(ledger, key);
  ledger->shrink(2);
  EXPECT_TRUE(!ledger->find("a") && !ledger->find("b") && ledger->find("c"));
  ledger->shrink(0);
  EXPECT_EQ(ledger->occupied(), held.pages());
}

TEST(PageLedger, ALeaseThatDoesNotFitEvictsNothing) {
  const auto ledger = std::make_shared<PageLedger>(0, 2, 4);
  published(ledger, "a");
  EXPECT_FALSE(PageRefs(ledger).lease(3));
  EXPECT_TRUE(ledger->find("a"));
}

TEST(PageLedger, NeverLeasesAPageThatIsHeldOrFindsOneThatWasReused) {
  constexpr int32_t kFirst = 2;
  constexpr int32_t kCount = 14;
  for (uint64_t seed = 0; seed < 30; ++seed) {
    std::mt19937_64 random(seed);
    const auto ledger = std::make_shared<PageLedger>(kFirst, kCount, 4);
    std::vector<PageRefs> holders(10);
    std::map<int32_t, std::string> contents;
    const auto held = [&holders] {
      std::set<int32_t> pages;
      for (const PageRefs& refs : holders) pages.insert(refs.pages().begin(), refs.pages().end());
      return pages;
    };
    for (int step = 0; step < 400; ++step) {
      PageRefs& holder = holders[random() % holders.size()];
      holder = PageRefs(ledger);
      const std::string key = std::to_string(random() % 12);
      const std::set<int32_t> before = held();
      if (random() % 50 == 0) {
        ledger->distrust();
        contents.clear();
      } else if (const auto found = ledger->find(key); found && random() % 2 == 0) {
        ASSERT_EQ(contents[found->page], key);
        holder.share(found->page);
      } else if (const auto count = static_cast<int32_t>(1 + random() % 3); holder.lease(count)) {
        for (const int32_t page : holder.pages()) {
          ASSERT_TRUE(page >= kFirst && page < kCount && !before.contains(page));
          contents[page] = page == holder.pages()[0] ? key : "";
        }
        ledger->publish(holder.pages()[0], key);
      } else {
        ASSERT_GT(std::ssize(before) + count, ledger->capacity());
      }
      ASSERT_EQ(ledger->in_use(), std::ssize(held()));
    }
    holders.clear();
    EXPECT_EQ(ledger->available(), kCount - kFirst);
  }
}

}  // namespace
}  // namespace stoker
