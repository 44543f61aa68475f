#include "supervisor/journal/page_ledger.h"

#include <algorithm>
#include <utility>

namespace stoker {

PageLedger::PageLedger(int32_t first_page, int32_t page_count, int32_t page_tokens)
    : page_tokens_(page_tokens), capacity_(std::max(page_count - first_page, 0)), pages_(page_count) {
  for (int32_t page = page_count - 1; page >= first_page; --page) free_.push_back(page);
}

PageLedger::Published PageLedger::publish(int32_t page, std::string key) {
  const auto [entry, added] = index_.try_emplace(std::move(key), Published{page, next_serial_++});
  if (added) pages_[page].key = &entry->first;
  return entry->second;
}

std::optional<PageLedger::Published> PageLedger::find(const std::string& key) const {
  const auto entry = index_.find(key);
  if (entry == index_.end()) return std::nullopt;
  return entry->second;
}

std::vector<int32_t> PageLedger::occupied() const {
  std::vector<int32_t> found;
  for (int32_t page = 0; page < std::ssize(pages_); ++page) {
    if (pages_[page].references > 0 || pages_[page].key != nullptr) found.push_back(page);
  }
  return found;
}

std::vector<std::string> PageLedger::keys() const {
  std::vector<std::string> found;
  found.reserve(index_.size());
  for (const int32_t page : evictable_) found.push_back(*pages_[page].key);
  for (const Page& page : pages_) {
    if (page.references > 0 && page.key != nullptr) found.push_back(*page.key);
  }
  return found;
}

// A page's key contains the serial of the page before it, which was published earlier and so has a lower serial.
// Going on from the highest serial therefore never reuses one that an inherited key refers to.
void PageLedger::inherit(std::vector<std::pair<std::string, Published>> publications) {
  for (auto& [key, published] : publications) {
    Page& page = pages_.at(published.page);
    page.key = &index_.try_emplace(std::move(key), published).first->first;
    page.place_in_evictable = evictable_.insert(evictable_.end(), published.page);
    next_serial_ = std::max(next_serial_, published.serial + 1);
  }
  std::erase_if(free_, [this](int32_t page) { return pages_[page].key != nullptr; });
}

void PageLedger::distrust() {
  for (Page& page : pages_) page.key = nullptr;
  index_.clear();
  free_.insert(free_.end(), evictable_.begin(), evictable_.end());
  evictable_.clear();
  ++epoch_;
}

void PageLedger::shrink(uint64_t pages) {
  while (cached() > 0 && std::cmp_greater(in_use() + cached(), pages)) evict_oldest();
}

void PageLedger::evict_oldest() {
  free_.push_back(evictable_.front());
  evictable_.pop_front();
  index_.erase(index_.find(*std::exchange(pages_[free_.back()].key, nullptr)));
}

int32_t PageLedger::lease() {
  if (free_.empty()) evict_oldest();
  const int32_t page = free_.back();
  free_.pop_back();
  pages_[page].references = 1;
  return page;
}

void PageLedger::retain(int32_t page) {
  if (pages_[page].references++ == 0) evictable_.erase(pages_[page].place_in_evictable);
}

void PageLedger::release(int32_t page) {
  Page& entry = pages_[page];
  if (--entry.references > 0) return;
  if (entry.key == nullptr) {
    free_.push_back(page);
  } else {
    entry.place_in_evictable = evictable_.insert(evictable_.end(), page);
  }
}

PageRefs& PageRefs::operator=(PageRefs&& other) noexcept {
  PageRefs old(std::move(other));
  std::swap(ledger_, old.ledger_);
  std::swap(pages_, old.pages_);
  return *this;
}

PageRefs::~PageRefs() {
  // Pages are evicted in the order of their release. Releasing the last page first leaves the start of a prefix
  // cached longest, and a prefix can only be looked up from its start.
  for (auto page = pages_.rbegin(); page != pages_.rend(); ++page) ledger_->release(*page);
}

bool PageRefs::lease(int32_t count) {
  if (count > ledger_->available()) return false;
  for (int32_t i = 0; i < count; ++i) pages_.push_back(ledger_->lease());
  return true;
}

void PageRefs::share(int32_t page) {
  ledger_->retain(page);
  pages_.push_back(page);
}

PageRefs PageRefs::split_off(int32_t first) {
  PageRefs tail(ledger_);
  tail.pages_.assign(pages_.begin() + first, pages_.end());
  pages_.resize(first);
  return tail;
}

}  // namespace stoker
