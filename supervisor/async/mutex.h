#pragma once

#include <memory>

#include "base/finally.h"
#include "supervisor/async/wait.h"

namespace stoker {

// Lets tasks take turns. It must outlive its locks.
class Mutex {
  struct Unlock {
    void operator()(Mutex* mutex) const {
      mutex->locked_ = false;
      mutex->unlocked_.notify_all();
    }
  };

 public:
  using Lock = std::unique_ptr<Mutex, Unlock>;

  Task<Lock> lock() {
    ++waiting_;
    const Finally done_waiting([this] { --waiting_; });
    while (locked_) co_await unlocked_.wait();
    locked_ = true;
    co_return Lock(this);
  }

  bool has_waiters() const { return waiting_ > 0; }

 private:
  bool locked_ = false;
  int waiting_ = 0;
  Condition unlocked_;
};

}  // namespace stoker
