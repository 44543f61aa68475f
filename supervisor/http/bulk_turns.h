#pragma once

#include <list>

#include "base/finally.h"
#include "supervisor/async/wait.h"

namespace stoker {

// Lets the large bodies of all requests move one piece in each turn of the loop. A small request needs a few dozen
// turns, and would otherwise wait in each of them for a piece of every large body. It must outlive those that wait.
class BulkTurns {
 public:
  Task<> wait() {
    Condition called;
    const auto place = queue_.insert(queue_.end(), &called);
    const Finally leave([this, place] {
      const bool was_first = place == queue_.begin();
      queue_.erase(place);
      if (was_first && !queue_.empty()) queue_.front()->notify_all();
    });
    co_await called.wait(place == queue_.begin() ? Clock::now() : kNever);
  }

 private:
  std::list<Condition*> queue_;
};

}  // namespace stoker
