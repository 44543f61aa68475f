#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

namespace stoker {

// Who uses which page of one KV region, and the index of the pages that have been published.
//
// A page is free, in use (it has references), or cached (published, and without references). Cached pages are evicted
// least recently used first. A published page is never written again while it keeps its key.
class PageLedger {
 public:
  struct Published {
    int32_t page = 0;
    uint64_t serial = 0;  // unique to this publication, so that a key can name the page before it
    static auto fields(auto& m) { return std::tie(m.page, m.serial); }
  };

  // Manages the pages from `first_page` up to `page_count`.
  PageLedger(int32_t first_page, int32_t page_count, int32_t page_tokens);

  int32_t page_tokens() const { return page_tokens_; }
  int32_t capacity() const { return capacity_; }
  int32_t cached() const { return static_cast<int32_t>(evictable_.size()); }
  int32_t published() const { return static_cast<int32_t>(index_.size()); }  // cached or in use
  int32_t available() const { return static_cast<int32_t>(free_.size()) + cached(); }
  int32_t in_use() const { return capacity() - available(); }

  // Keys are compared whole, so no choice of prompt can make two collide. If the key is taken, the page stays private
  // and the earlier publication is returned.
  Published publish(int32_t page, std::string key);
  std::optional<Published> find(const std::string& key) const;

  // The pages that are in use or cached, in ascending order.
  std::vector<int32_t> occupied() const;

  // For another ledger of the same region: the keys, least recently used first and those in use last.
  std::vector<std::string> keys() const;
  // Into a ledger that has not been used, in that order. They are cached.
  void inherit(std::vector<std::pair<std::string, Published>> publications);

  // Evicts cached pages until no more than that many are occupied, or none is cached.
  void shrink(uint64_t pages);

  // The region may be corrupt: empties the index and begins a new epoch.
  void distrust();
  uint64_t epoch() const { return epoch_; }

 private:
  friend class PageRefs;
  friend class PageTransfer;

  struct Page {
    int32_t references = 0;
    const std::string* key = nullptr;  // in index_
    std::list<int32_t>::iterator place_in_evictable;
  };

  void evict_oldest();
  int32_t lease();
  void retain(int32_t page);
  void release(int32_t page);

  int32_t page_tokens_;
  int32_t capacity_;
  std::vector<Page> pages_;
  std::vector<int32_t> free_;     // a stack, which keeps the touched part of a memfd small
  std::list<int32_t> evictable_;  // least recently used first
  std::unordered_map<std::string, Published> index_;
  uint64_t next_serial_ = 1;
  uint64_t epoch_ = 0;
};

// Owns one reference to each of a list of pages.
class PageRefs {
 public:
  PageRefs() = default;
  explicit PageRefs(std::shared_ptr<PageLedger> ledger) : ledger_(std::move(ledger)) {}
  PageRefs(PageRefs&&) noexcept = default;
  PageRefs& operator=(PageRefs&& other) noexcept;
  ~PageRefs();

  const std::shared_ptr<PageLedger>& ledger() const { return ledger_; }
  const std::vector<int32_t>& pages() const { return pages_; }
  int32_t size() const { return static_cast<int32_t>(pages_.size()); }
  bool empty() const { return pages_.empty(); }

  // Appends that many pages of its own, or none and returns false.
  bool lease(int32_t count);
  // Appends a page that is in use or cached.
  void share(int32_t page);
  // Moves out the pages from that index on.
  PageRefs split_off(int32_t first);

 private:
  std::shared_ptr<PageLedger> ledger_;
  std::vector<int32_t> pages_;
};

}  // namespace stoker
