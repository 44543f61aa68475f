#include "supervisor/http/body_budget.h"

#include "base/finally.h"

namespace stoker {

BodyBudget::Share& BodyBudget::Share::operator=(Share&& other) noexcept {
  shrink_to(0);
  budget_ = other.budget_;
  bytes_ = std::exchange(other.bytes_, 0);
  return *this;
}

void BodyBudget::Share::shrink_to(uint64_t bytes) {
  if (bytes >= bytes_) return;
  budget_->used_bytes_ -= std::exchange(bytes_, bytes) - bytes;
  budget_->grant();
}

void BodyBudget::set_total(uint64_t bytes) {
  total_bytes_ = bytes;
  grant();
}

BodyBudget::Share BodyBudget::try_take(uint64_t bytes) {
  Share share;
  if (used_bytes_ > 0 && (used_bytes_ > total_bytes_ || bytes > (total_bytes_ - used_bytes_) / 2)) return share;
  used_bytes_ += bytes;
  share.budget_ = this;
  share.bytes_ = bytes;
  return share;
}

Task<BodyBudget::Share> BodyBudget::take(uint64_t bytes, Instant deadline) {
  Waiter waiter{.bytes = bytes, .share = try_take(bytes)};
  if (waiter.share.bytes() == 0) {
    const auto place = waiters_.insert(waiters_.end(), &waiter);
    const Finally leave([this, place] { waiters_.erase(place); });
    co_await waiter.granted.wait(deadline);
  }
  co_return std::move(waiter.share);
}

void BodyBudget::grant() {
  for (Waiter* waiter : waiters_) {
    if (waiter->share.bytes() > 0) continue;
    waiter->share = try_take(waiter->bytes);
    if (waiter->share.bytes() > 0) waiter->granted.notify_all();
  }
}

}  // namespace stoker
