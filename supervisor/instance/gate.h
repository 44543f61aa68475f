#pragma once

#include <functional>
#include <memory>
#include <string>

#include "supervisor/async/presence.h"
#include "supervisor/async/wait.h"
#include "supervisor/http/message.h"

namespace stoker {

// What happens to a request that arrives.
enum class Admission : uint8_t { kServe, kHold, kRefuse };

// Thrown at a poll in place of waking its worker.
class WorkerAsleep : public HttpError {
 public:
  WorkerAsleep() : HttpError(503, "the worker is parked", "worker_unavailable") {}
};

// Where a worker's requests wait while it is down. It must outlive them.
class Gate {
 public:
  using Pass = std::unique_ptr<Presence>;  // held while the request is being served

  // `asleep` says that the worker is parked, or on its way there or back.
  void set(Admission admission, std::string refusal, bool asleep);

  // Waits until the gate is open. Throws an HttpError if it refuses or the hold runs out. A poll that waits is not
  // counted.
  Task<Pass> enter(Instant arrived, Duration hold, Demand& demand);

  // When a request should look again whether it has been held too long. Throws an HttpError if it has.
  Instant check_hold(Instant arrived, Duration hold) const;

  size_t waiting() const { return waiting_; }
  size_t inside() const { return inside_; }
  size_t polls_inside() const { return polls_inside_; }
  bool busy() const { return waiting_ + inside_ > polls_inside_; }
  // Notes the requests that are inside now, for as long as they stay.
  void mark() {
    marked_ = inside_;
    first_unmarked_ = next_serial_;
  }
  bool has_marked() const { return marked_ > 0; }
  Instant last_left() const { return last_left_; }  // polls do not count

  std::function<void()> on_change;  // the first request has begun to wait, or the last has left

 private:
  void count(int step, bool polling, uint64_t& serial);

  Admission admission_ = Admission::kRefuse;
  std::string refusal_;
  bool asleep_ = false;
  Instant closed_at_;
  Instant last_left_;
  size_t waiting_ = 0;
  size_t inside_ = 0;
  size_t polls_inside_ = 0;
  size_t marked_ = 0;
  uint64_t next_serial_ = 0;
  uint64_t first_unmarked_ = 0;
  Condition changed_;
};

}  // namespace stoker
