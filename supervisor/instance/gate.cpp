#include "supervisor/instance/gate.h"

#include <algorithm>

#include "base/finally.h"
#include "base/units.h"

namespace stoker {

void Gate::count(int step, bool polling, uint64_t& serial) {
  inside_ += step;
  if (polling) polls_inside_ += step;
  if (step > 0) {
    serial = next_serial_++;
    return;
  }
  if (serial < first_unmarked_) --marked_;
  if (!polling) last_left_ = Clock::now();
  if (inside_ == polls_inside_) on_change();
}

void Gate::set(Admission admission, std::string refusal, bool asleep) {
  refusal_ = std::move(refusal);
  if (asleep != std::exchange(asleep_, asleep)) changed_.notify_all();
  if (admission == admission_) return;
  admission_ = admission;
  closed_at_ = Clock::now();
  changed_.notify_all();
}

Task<Gate::Pass> Gate::enter(Instant arrived, Duration hold, Demand& demand) {
  const bool polling = demand.polling;
  if (!polling && ++waiting_ == 1 && admission_ == Admission::kHold) on_change();
  const Finally done_waiting([this, polling] { waiting_ -= polling ? 0 : 1; });
  while (admission_ == Admission::kHold) {
    if (polling && asleep_) throw WorkerAsleep();
    co_await changed_.wait(check_hold(arrived, hold));
  }
  if (admission_ == Admission::kRefuse) throw HttpError(503, refusal_, "worker_unavailable");
  co_return std::make_unique<Presence>(
      demand, [this, polling, serial = uint64_t{0}](int step) mutable { count(step, polling, serial); });
}

Instant Gate::check_hold(Instant arrived, Duration hold) const {
  constexpr Duration kShortestLook = std::chrono::milliseconds(100);
  if (admission_ != Admission::kHold) return after(std::max(hold, kShortestLook));
  const Instant deadline = std::max(arrived, closed_at_) + hold;
  if (Clock::now() < deadline) return deadline;
  throw HttpError(503, formatted("no instance came up within {}: {}", format_duration(hold), refusal_), "hold_timeout");
}

}  // namespace stoker
