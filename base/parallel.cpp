#include "base/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <fstream>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace stoker {

int usable_cores() {
  cpu_set_t allowed;
  int64_t cores = ::sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    cores = std::min(cores, (quota + period - 1) / period);
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

void parallel_for(size_t count, int threads, const std::function<void(size_t, int)>& work) {
  std::atomic<size_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  const auto drain = [&](int thread) {
    try {
      for (size_t index = next++; index < count && !failed; index = next++) work(index, thread);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  {
    std::vector<std::jthread> others;
    try {
      for (int thread = 1; thread < threads && std::cmp_less(thread, count); ++thread)
        others.emplace_back(drain, thread);
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the threads that there are do it all
    }
    drain(0);
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace stoker
