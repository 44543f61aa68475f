#include "supervisor/snapshot/reseed.h"

#include <csignal>

#include "base/error.h"
#include "base/units.h"
#include "ipc/preload_protocol.h"
#include "supervisor/async/wait.h"
#include "supervisor/process/procfs.h"

namespace stoker {
namespace {

struct ReseedingThread {
  pid_t process = 0;
  pid_t thread = 0;
};

std::vector<ReseedingThread> signal_reseeding_threads(const std::vector<pid_t>& pids) {
  std::vector<ReseedingThread> threads;
  for (const pid_t pid : pids) {
    for (const pid_t thread : threads_named(pid, kReseedThread)) {
      if (::tgkill(pid, thread, kReseedSignal) == 0) threads.push_back({pid, thread});
    }
  }
  return threads;
}

}  // namespace

Task<> reseed(std::vector<pid_t> pids) {
  constexpr Duration kLimit = std::chrono::seconds(20);
  const Instant deadline = after(kLimit);
  Task<std::vector<ReseedingThread>> signalling = in_thread([pids] { return signal_reseeding_threads(pids); });
  const std::vector<ReseedingThread> threads = co_await signalling;
  for (const auto& [process, thread] : threads) {
    while (::tgkill(process, thread, 0) == 0) {
      if (Clock::now() > deadline)
        fail("process {} did not reseed its random generators within {}", process, format_duration(kLimit));
      co_await sleep_for(std::chrono::milliseconds(1));
    }
  }
}

}  // namespace stoker
