// What it costs to know a program's inputs. Run it as root:
//
//   bench-inputs RUNS COMMAND...
//
// The command does a warm-up and exits. It runs in a sandbox, in turns unwatched and as a worker does, and the times
// include those of the init, which watches. Then the inputs of the last run are checked as they are before a restore.

#include <sys/resource.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "supervisor/async/loop.h"
#include "supervisor/async/wait.h"
#include "supervisor/process/sandbox.h"
#include "supervisor/snapshot/inputs.h"

namespace stoker {
namespace {

constexpr int kChecks = 21;

double cpu_ms(int whose) {
  rusage usage{};
  ::getrusage(whose, &usage);
  const auto in_ms = [](const timeval& time) {
    return static_cast<double>(time.tv_sec * 1'000'000 + time.tv_usec) / 1e3;
  };
  return in_ms(usage.ru_utime) + in_ms(usage.ru_stime);
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// Of each run, in milliseconds.
struct Times {
  void add(int whose_cpu, const std::function<void()>& work) {
    const Instant start = Clock::now();
    const double cpu_before = cpu_ms(whose_cpu);
    work();
    wall.push_back(to_ms(Clock::now() - start));
    cpu.push_back(cpu_ms(whose_cpu) - cpu_before);
  }

  void report(const char* name) const {
    std::printf("%-10s wall: median %9.1f ms, least %9.1f    CPU: median %9.1f ms, least %9.1f\n", name, median(wall),
                std::ranges::min(wall), median(cpu), std::ranges::min(cpu));
  }

  std::vector<double> wall;
  std::vector<double> cpu;
};

// A shell keeps the sandbox alive after the command, and says on its output that the command has succeeded.
std::vector<Access> warm_up(EventLoop& loop, const std::vector<std::string>& command, bool watched) {
  Launch launch{.argv = {"sh", "-c", R"("$@" >/dev/null 2>&1 && echo && exec sleep infinity)", "sh"},
                .isolated = true,
                .watched = watched,
                .copyable = watched};
  launch.argv.insert(launch.argv.end(), command.begin(), command.end());
  const std::unique_ptr<Sandbox> sandbox = loop.run(Sandbox::start(launch));
  const UniqueFd output = sandbox->take_output();
  loop.run(readable(output.get()));
  if (char line = 0; ::read(output.get(), &line, 1) != 1) fail("{} has failed", command.front());
  std::vector<Access> accesses = watched ? loop.run(sandbox->accesses()) : std::vector<Access>();
  sandbox->kill();
  loop.run(sandbox->gone());
  return accesses;
}

void measure(int runs, const std::vector<std::string>& command) {
  EventLoop loop;
  warm_up(loop, command, false);  // fills the caches
  Times unwatched;
  Times watched;
  std::vector<Access> accesses;
  std::vector<double> added;  // in percent, within each pair of runs, because a host's speed drifts
  for (int run = 0; run < runs; ++run) {
    if (run % 2 == 0) unwatched.add(RUSAGE_CHILDREN, [&] { warm_up(loop, command, false); });
    watched.add(RUSAGE_CHILDREN, [&] { accesses = warm_up(loop, command, true); });
    if (run % 2 == 1) unwatched.add(RUSAGE_CHILDREN, [&] { warm_up(loop, command, false); });
    added.push_back(100 * (watched.wall.back() / unwatched.wall.back() - 1));
  }
  unwatched.report("unwatched");
  watched.report("watched");
  // The true median lies within the square root of n places of the middle, 19 times in 20.
  std::ranges::sort(added);
  const int outside = std::max(runs / 2 - static_cast<int>(std::lround(std::sqrt(runs))), 0);
  std::printf("watching adds %.1f%% to the wall time of the median pair; the 95%% interval is %.1f to %.1f\n",
              median(added), added[outside], added[runs - 1 - outside]);

  Times finding;
  Inputs inputs;
  finding.add(RUSAGE_SELF, [&] { inputs = find_inputs(accesses, {}, Reading::kOwnSmallFiles); });
  const WriteWatcher writes(is_noise);
  Times checking;
  for (int check = 0; check < kChecks; ++check) {
    checking.add(RUSAGE_SELF, [&] {
      const std::vector<InputChange> changes = find_changes(inputs.files, writes, false);
      if (!changes.empty()) fail("{}", changes.front().describe());
    });
  }
  std::printf("%zu paths were used, and %zu are inputs\n", accesses.size(), inputs.files.size());
  finding.report("finding");
  checking.report("checking");
}

}  // namespace
}  // namespace stoker

int main(int argc, char** argv) try {
  const int64_t runs = argc > 2 ? stoker::to_number(argv[1]).value_or(0) : 0;
  if (runs < 1) stoker::fail("usage: bench-inputs RUNS COMMAND...");
  stoker::measure(static_cast<int>(runs), {argv + 2, argv + argc});
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return EXIT_FAILURE;
}
