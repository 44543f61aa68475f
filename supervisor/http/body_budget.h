#pragma once

#include <cstdint>
#include <list>
#include <utility>

#include "supervisor/async/wait.h"

namespace stoker {

// The memory that the buffered bodies of all requests share. It must outlive its shares.
//
// A body gets its whole share at once, so uploads cannot deadlock. It must leave free as much as it takes, so large
// bodies cannot keep smaller ones out. A body that is larger than half of the budget is let in when it would be alone.
class BodyBudget {
 public:
  class Share {
   public:
    Share() = default;
    Share(Share&& other) noexcept { *this = std::move(other); }
    Share& operator=(Share&& other) noexcept;
    ~Share() { shrink_to(0); }

    uint64_t bytes() const { return bytes_; }
    void shrink_to(uint64_t bytes);

   private:
    friend class BodyBudget;

    BodyBudget* budget_ = nullptr;
    uint64_t bytes_ = 0;
  };

  explicit BodyBudget(uint64_t total_bytes) : total_bytes_(total_bytes) {}
  BodyBudget(BodyBudget&&) = delete;

  void set_total(uint64_t bytes);

  // The share is empty if there is no room now, or none came by the deadline.
  Share try_take(uint64_t bytes);
  Task<Share> take(uint64_t bytes, Instant deadline);

  uint64_t used_bytes() const { return used_bytes_; }
  // What is kept only in case of a death may stay while this holds, so that it never keeps a new body out.
  bool is_half_free() const { return used_bytes_ <= total_bytes_ / 2; }
  size_t waiting() const { return waiters_.size(); }

 private:
  struct Waiter {
    uint64_t bytes = 0;
    Share share;
    Condition granted;
  };

  void grant();

  uint64_t total_bytes_;
  uint64_t used_bytes_ = 0;
  std::list<Waiter*> waiters_;  // oldest first; each belongs to a take()
};

}  // namespace stoker
