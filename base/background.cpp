#include "base/background.h"

#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "base/error.h"

namespace stoker {
namespace {

struct Threads {
  std::mutex mutex;
  std::condition_variable changed;
  int count = 0;
  std::vector<std::function<void()>> postponed;

  std::function<void()> take_postponed() {
    const std::lock_guard lock(mutex);
    if (postponed.empty()) return nullptr;
    std::function<void()> work = std::move(postponed.back());
    postponed.pop_back();
    return work;
  }

  void add(int step) {
    const std::lock_guard lock(mutex);
    count += step;
    changed.notify_all();
  }
};

// Never destroyed, as a thread that is stuck in the kernel may outlast the static objects.
Threads& running() {
  static auto* const threads = new Threads;
  return *threads;
}

}  // namespace

void run_in_background(std::function<void()> work) {
  running().add(1);
  std::shared_ptr<Threads> counted(&running(), [](Threads* threads) { threads->add(-1); });
  try {
    std::thread([counted = std::move(counted), work = std::move(work)]() mutable {
      // What the work owns goes before it counts as done.
      for (; work; work = running().take_postponed()) std::exchange(work, nullptr)();
    }).detach();
  } catch (const std::system_error& error) {
    fail("cannot start a thread: {}", error.code().message());
  }
}

void clean_up_in_background(std::function<void()> work) {
  try {
    run_in_background(work);
  } catch (const Error&) {
    const std::lock_guard lock(running().mutex);
    running().postponed.push_back(std::move(work));
  }
}

bool wait_for_background(Instant deadline) {
  std::unique_lock lock(running().mutex);
  return running().changed.wait_until(lock, deadline, [] { return running().count == 0; });
}

}  // namespace stoker
