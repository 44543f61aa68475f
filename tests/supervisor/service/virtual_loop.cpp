#include "tests/supervisor/service/virtual_loop.h"

#include <deque>
#include <map>
#include <optional>
#include <stdexcept>

#include "supervisor/async/loop.h"

namespace stoker {
namespace {

using Timers = std::multimap<Instant, loop_detail::Handle*>;

Instant virtual_now;
std::deque<std::function<void()>> posted;
Timers timers;
EventLoop* virtual_loop = nullptr;

}  // namespace

struct loop_detail::Handle {
  void stop() {
    if (entry) timers.erase(*std::exchange(entry, std::nullopt));
  }

  std::function<void()> on_time;
  std::optional<Timers::iterator> entry;
};

void loop_detail::CloseHandle::operator()(Handle* handle) const {
  handle->stop();
  delete handle;
}

struct EventLoop::State {};

EventLoop::EventLoop() {
  virtual_loop = this;
  virtual_now = Instant(std::chrono::hours(1));
}

EventLoop::~EventLoop() { posted.clear(); }

EventLoop& EventLoop::current() { return *virtual_loop; }

void EventLoop::post(std::function<void()> work) { posted.push_back(std::move(work)); }

Timer::Timer(std::function<void()> on_time) : handle_(new loop_detail::Handle{std::move(on_time)}) {}

void Timer::set(Instant when) {
  handle_->stop();
  if (when != kNever) handle_->entry = timers.emplace(when, handle_.get());
}

FdWatch::FdWatch(int /*fd*/, std::function<void()> /*on_ready*/) {  // NOLINT(performance-unnecessary-value-param)
  throw std::logic_error("the controller must not wait for a descriptor");
}

void FdWatch::want(bool /*readable*/, bool /*writable*/) {}

void run_virtually(Duration limit, const std::function<void()>& between) {
  constexpr int kMostCallbacksAtOnce = 100'000;
  const Instant end = virtual_now + limit;
  for (int at_once = 0; !posted.empty() || (!timers.empty() && timers.begin()->first <= end); ++at_once) {
    if (at_once > kMostCallbacksAtOnce) throw std::logic_error("tasks wake each other without end");
    std::function<void()> work;
    if (posted.empty()) {
      const auto [when, timer] = *timers.begin();
      if (when > virtual_now) at_once = 0;
      virtual_now = std::max(virtual_now, when);
      timer->stop();
      work = timer->on_time;
    } else {
      work = std::move(posted.front());
      posted.pop_front();
    }
    work();
    between();
  }
  virtual_now = end;
}

}  // namespace stoker

std::chrono::steady_clock::time_point std::chrono::steady_clock::now() noexcept { return stoker::virtual_now; }
