#pragma once

#include <memory>
#include <string>

#include "supervisor/async/wait.h"
#include "supervisor/http/message.h"
#include "supervisor/policy/lifecycle.h"

namespace stoker {

// The request has not been touched, and whatever has taken its worker's place may serve it.
class TurnedAway : public HttpError {
 public:
  using HttpError::HttpError;
};

// Where a worker's requests wait while it is down. It must outlive them.
class Gate {
  struct Leave {
    void operator()(Gate* gate) const;
    uint64_t serial;
  };

 public:
  using Pass = std::unique_ptr<Gate, Leave>;  // held while the request is being served

  void set(Admission admission, std::string refusal);
  Admission admission() const { return admission_; }
  const std::string& refusal() const { return refusal_; }

  // While this is set, those that would enter are TurnedAway. Those inside are served as before.
  void turn_away(bool turning_away);

  // Waits until the gate is open. Throws an HttpError if it refuses or the hold runs out.
  Task<Pass> enter(Instant arrived, Duration hold);

  // When a request should look again whether it has been held too long. Throws an HttpError if it has.
  Instant check_hold(Instant arrived, Duration hold) const;

  size_t waiting() const { return waiting_; }
  size_t inside() const { return inside_; }
  bool busy() const { return waiting_ + inside_ > 0; }
  // Notes the requests that are inside now, for as long as they stay.
  void mark() {
    marked_ = inside_;
    first_unmarked_ = next_serial_;
  }
  bool has_marked() const { return marked_ > 0; }
  Instant last_left() const { return last_left_; }

  // Notified when the admission changes and when the last request has left.
  Condition& changed() { return changed_; }

 private:
  Admission admission_ = Admission::kRefuse;
  std::string refusal_;
  bool turning_away_ = false;
  Instant closed_at_;
  Instant last_left_;
  size_t waiting_ = 0;
  size_t inside_ = 0;
  size_t marked_ = 0;
  uint64_t next_serial_ = 0;
  uint64_t first_unmarked_ = 0;
  Condition changed_;
};

}  // namespace stoker
