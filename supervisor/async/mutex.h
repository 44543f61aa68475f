#pragma once

#include <memory>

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
    while (locked_) co_await unlocked_.wait();
    locked_ = true;
    co_return Lock(this);
  }

 private:
  bool locked_ = false;
  Condition unlocked_;
};

}  // namespace stoker
