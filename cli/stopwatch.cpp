#include "cli/stopwatch.h"

#include <unistd.h>

#include <condition_variable>
#include <cstdio>
#include <mutex>

#include "base/format.h"
#include "base/text.h"

namespace stoker::cli {
namespace {

void draw(const std::string& line) { static_cast<void>(std::fputs(("\r\x1b[K" + line).c_str(), stderr)); }

void count_seconds(const std::stop_token& stop, const std::string& activity) {
  std::mutex mutex;
  std::condition_variable_any never;
  std::unique_lock lock(mutex);
  int seconds = 0;
  while (!never.wait_for(lock, stop, std::chrono::seconds(1), [&stop] { return stop.stop_requested(); })) {
    draw(formatted("{}: {} s", activity, ++seconds));
  }
  if (seconds > 0) draw("");
}

}  // namespace

Stopwatch::Stopwatch(const std::string& activity) {
  if (::isatty(STDERR_FILENO) != 0) thread_ = std::jthread(count_seconds, one_line(activity));
}

}  // namespace stoker::cli
