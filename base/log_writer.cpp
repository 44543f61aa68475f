#include "base/log_writer.h"

#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <mutex>
#include <thread>
#include <utility>

#include "base/log.h"
#include "base/units.h"

namespace stoker {
namespace {

constexpr size_t kMostQueuedLogBytes = kMiB;

struct LogQueue {
  std::mutex mutex;
  std::condition_variable changed;
  std::string lines;
  size_t dropped = 0;
  bool writing = false;
};

// Never freed, as its thread may be stuck in a write when the process exits.
std::atomic<LogQueue*> log_queue{nullptr};

// A log that cannot be written must not stop the service, so errors are ignored.
void write_to_stderr(std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = ::write(STDERR_FILENO, text.data(), text.size());
    pollfd room{.fd = STDERR_FILENO, .events = POLLOUT};
    if (written < 0 && (errno != EAGAIN || ::poll(&room, 1, -1) < 0)) return;
    if (written > 0) text.remove_prefix(written);
  }
}

[[noreturn]] void write_queued_lines(LogQueue& queue) {
  sigset_t all;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_BLOCK, &all, nullptr);
  std::unique_lock lock(queue.mutex);
  while (true) {
    queue.writing = false;
    queue.changed.notify_all();
    queue.changed.wait(lock, [&queue] { return !queue.lines.empty(); });
    queue.writing = true;
    const std::string lines = std::exchange(queue.lines, {});
    const size_t dropped = std::exchange(queue.dropped, 0);
    lock.unlock();
    if (dropped > 0) log_warning("{} lines of this log were dropped, because nothing was reading them", dropped);
    write_to_stderr(lines);
    lock.lock();
  }
}

}  // namespace

BackgroundLogging::BackgroundLogging() {
  struct stat file{};
  if (::fstat(STDERR_FILENO, &file) != 0 || S_ISREG(file.st_mode)) return;
  auto* const queue = new LogQueue;
  std::thread(write_queued_lines, std::ref(*queue)).detach();
  log_queue = queue;
}

BackgroundLogging::~BackgroundLogging() {
  flush();
  log_queue = nullptr;
}

void BackgroundLogging::flush() {
  LogQueue* const queue = log_queue;
  if (queue == nullptr) return;
  std::unique_lock lock(queue->mutex);
  queue->changed.wait_for(lock, std::chrono::seconds(1), [queue] { return queue->lines.empty() && !queue->writing; });
}

void write_to_log(const std::string& line) {
  LogQueue* const queue = log_queue;
  if (queue == nullptr) {
    static_cast<void>(std::fputs(line.c_str(), stderr));
    return;
  }
  const std::lock_guard lock(queue->mutex);
  if (queue->lines.size() >= kMostQueuedLogBytes) {
    ++queue->dropped;
  } else {
    queue->lines += line;
    queue->changed.notify_all();
  }
}

}  // namespace stoker
