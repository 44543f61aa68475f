#pragma once

#include <coroutine>
#include <exception>
#include <optional>
#include <utility>

namespace stoker {

template <typename T>
class Task;

namespace task_detail {

struct PromiseBase {
  struct ResumeWaiter : std::suspend_always {
    std::coroutine_handle<> waiter;
    std::coroutine_handle<> await_suspend(std::coroutine_handle<> /*finished*/) const noexcept { return waiter; }
  };

  std::suspend_always initial_suspend() const noexcept { return {}; }
  ResumeWaiter final_suspend() const noexcept { return {{}, waiter}; }
  void unhandled_exception() { error = std::current_exception(); }

  std::coroutine_handle<> waiter = std::noop_coroutine();
  std::exception_ptr error;
};

template <typename T>
struct Promise : PromiseBase {
  Task<T> get_return_object() { return Task<T>(std::coroutine_handle<Promise>::from_promise(*this)); }
  void return_value(T result) { value.emplace(std::move(result)); }
  T take() { return std::move(value).value(); }

  std::optional<T> value;
};

template <>
struct Promise<void> : PromiseBase {
  Task<void> get_return_object();
  void return_void() {}
  void take() {}
};

}  // namespace task_detail

// A coroutine that starts when it is awaited. Destroying a suspended one cancels it: its locals are destroyed, and
// that is its undo. A task must not destroy itself, and what it takes by reference must outlive it.
//
// GCC 12 destroys twice a lambda, a braced aggregate or the result of a ?: that is written inside a co_await
// expression. If one owns anything, give it a name first; tools/lint checks this.
template <typename T = void>
class [[nodiscard]] Task {
 public:
  using promise_type = task_detail::Promise<T>;

  Task() = default;
  explicit Task(std::coroutine_handle<promise_type> frame) : frame_(frame) {}
  Task(Task&& other) noexcept : frame_(std::exchange(other.frame_, {})) {}
  Task& operator=(Task&& other) noexcept {
    const Task old(std::exchange(frame_, std::exchange(other.frame_, {})));
    return *this;
  }
  ~Task() {
    if (frame_) frame_.destroy();
  }

  // For the owner of a task that nothing awaits: runs it up to its first wait.
  void start() { frame_.resume(); }
  bool done() const { return !frame_ || frame_.done(); }

  bool await_ready() const noexcept { return false; }
  // A task that ends without waiting returns here. Were control handed over instead, a loop of such tasks would
  // overflow the stack wherever GCC makes no tail calls, as under the sanitizers.
  bool await_suspend(std::coroutine_handle<> waiter) noexcept {
    frame_.resume();
    frame_.promise().waiter = waiter;
    return !frame_.done();
  }
  T await_resume() {
    if (frame_.promise().error) std::rethrow_exception(frame_.promise().error);
    return frame_.promise().take();
  }

 private:
  std::coroutine_handle<promise_type> frame_;
};

inline Task<void> task_detail::Promise<void>::get_return_object() {
  return Task<void>(std::coroutine_handle<Promise>::from_promise(*this));
}

}  // namespace stoker
