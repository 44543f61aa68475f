#include "supervisor/process/run_program.h"

#include <unistd.h>

#include <array>
#include <csignal>

#include "base/error.h"
#include "base/units.h"
#include "supervisor/async/job.h"
#include "supervisor/async/loop.h"
#include "supervisor/process/init_process.h"
#include "supervisor/process/sandbox.h"

namespace stoker {
namespace {

// Keeps the end of what comes through a pipe.
class Capture {
 public:
  explicit Capture(UniqueFd pipe) : pipe_(std::move(pipe)), watch_(pipe_.get(), [this] { read_some(); }) {
    watch_.want(true, false);
  }

  std::string finish() {
    while (read_some()) continue;
    keep_tail();
    return std::move(text_);
  }

 private:
  static constexpr size_t kKeptBytes = 16 * kMiB;

  bool read_some() {
    std::array<char, 64 * kKiB> block{};
    const ssize_t got = ::read(pipe_.get(), block.data(), block.size());
    if (got == 0) watch_.want(false, false);
    if (got <= 0) return false;
    text_.append(block.data(), got);
    if (text_.size() > 2 * kKeptBytes) keep_tail();
    return true;
  }

  void keep_tail() {
    if (text_.size() > kKeptBytes) text_.erase(0, text_.size() - kKeptBytes);
  }

  UniqueFd pipe_;
  FdWatch watch_;
  std::string text_;
};

// A download has no deadline, so one that a signal has stopped is continued.
Task<> keep_running(Sandbox& sandbox) {
  while (true) {
    co_await sleep_for(std::chrono::seconds(5));
    sandbox.signal(SIGCONT);
  }
}

}  // namespace

Task<ProgramResult> run_program(std::vector<std::string> argv, Instant deadline, RunOptions options) {
  const Instant start = Clock::now();
  const Launch launch{.argv = std::move(argv),
                      .env = std::move(options.env),
                      .cwd = std::move(options.cwd),
                      .isolated = options.isolated,
                      .user = std::move(options.user)};
  const std::unique_ptr<Sandbox> sandbox = co_await Sandbox::create(launch);
  if (!options.shared_memory_at.empty()) sandbox->mount("/dev/shm", options.shared_memory_at);

  FdPair error_pipe = make_output_pipe();
  Capture output(sandbox->take_output());
  Capture errors(std::move(error_pipe.first));
  std::vector<UniqueFd> fds(kFirstChannelFd);
  fds[STDOUT_FILENO] = std::move(sandbox->take_inner_ends().back());
  fds[STDERR_FILENO] = options.inherit_errors ? duplicate(STDERR_FILENO) : std::move(error_pipe.second);
  co_await sandbox->start_main(launch, std::move(fds));

  bool late = false;
  Timer limit([&] {
    late = true;
    sandbox->kill();
  });
  limit.set(deadline);
  const Job continuing(keep_running(*sandbox));
  const ExitStatus status = co_await sandbox->exited();
  if (late) fail("{} did not finish within {}", launch.argv.front(), format_duration(deadline - start));
  co_return ProgramResult{status, output.finish(), errors.finish(), sandbox->shared_memory()};
}

Task<ProgramResult> run_program(std::vector<std::string> argv, Instant deadline) {
  return run_program(std::move(argv), deadline, RunOptions());
}

}  // namespace stoker
