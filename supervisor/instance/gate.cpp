#include "supervisor/instance/gate.h"

#include <algorithm>

#include "base/finally.h"
#include "base/units.h"

namespace stoker {

void Gate::Leave::operator()(Gate* gate) const {
  if (serial < gate->first_unmarked_) --gate->marked_;
  gate->last_left_ = Clock::now();
  if (--gate->inside_ == 0) gate->on_change();
}

void Gate::set(Admission admission, std::string refusal) {
  refusal_ = std::move(refusal);
  if (admission == admission_) return;
  admission_ = admission;
  closed_at_ = Clock::now();
  changed_.notify_all();
}

Task<Gate::Pass> Gate::enter(Instant arrived, Duration hold) {
  if (++waiting_ == 1 && admission_ == Admission::kHold) on_change();
  const Finally done_waiting([this] { --waiting_; });
  while (admission_ == Admission::kHold) co_await changed_.wait(check_hold(arrived, hold));
  if (admission_ == Admission::kRefuse) throw HttpError(503, refusal_, "worker_unavailable");
  ++inside_;
  co_return Pass(this, Leave{next_serial_++});
}

Instant Gate::check_hold(Instant arrived, Duration hold) const {
  constexpr Duration kShortestLook = std::chrono::milliseconds(100);
  if (admission_ != Admission::kHold) return after(std::max(hold, kShortestLook));
  const Instant deadline = std::max(arrived, closed_at_) + hold;
  if (Clock::now() < deadline) return deadline;
  throw HttpError(503, formatted("no instance came up within {}: {}", format_duration(hold), refusal_), "hold_timeout");
}

}  // namespace stoker
