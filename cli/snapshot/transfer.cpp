#include "cli/snapshot/transfer.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>

#include "base/error.h"
#include "base/finally.h"
#include "base/hash.h"
#include "base/units.h"
#include "supervisor/process/procfs.h"

namespace stoker::snapshot_cli {
namespace {

void draw(const std::string& text) { static_cast<void>(std::fputs(("\r\x1b[K" + text).c_str(), stderr)); }

struct Interruption {
  volatile sig_atomic_t null_fd = -1;
  volatile sig_atomic_t copied_fd = -1;
  volatile sig_atomic_t signal = 0;
};

Interruption& interruption() {
  static constinit Interruption state;
  return state;
}

void interrupt(int signal) {
  interruption().signal = signal;
  ::dup2(interruption().null_fd, interruption().copied_fd);
}

bool give_name(const UniqueFd& nameless, const fs::path& name) {
  return ::linkat(AT_FDCWD, path_of(nameless).c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0;
}

}  // namespace

ProgressLine::ProgressLine(const char* verb) : verb_(verb), on_terminal_(::isatty(STDERR_FILENO) != 0) {}

ProgressLine::~ProgressLine() {
  if (shown_percent_ >= 0) draw("");
}

void ProgressLine::operator()(uint64_t done_bytes, uint64_t all_bytes) {
  if (!on_terminal_ || all_bytes == 0) return;
  const auto percent = static_cast<int>(done_bytes * 100 / all_bytes);
  if (percent == std::exchange(shown_percent_, percent)) return;
  draw(formatted("{} {}% of {}", verb_, percent, format_bytes(all_bytes)));
}

EndsOnSignal::EndsOnSignal(int fd) : null_(open_file("/dev/null", O_RDONLY)) {
  interruption().null_fd = null_.get();
  interruption().copied_fd = fd;
  struct sigaction action{};
  action.sa_handler = interrupt;
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  for (size_t i = 0; i < kSignals.size(); ++i) {
    ::sigaction(kSignals[i], nullptr, &before_[i]);
    if (before_[i].sa_handler != SIG_IGN) ::sigaction(kSignals[i], &action, nullptr);
  }
}

EndsOnSignal::~EndsOnSignal() {
  for (size_t i = 0; i < kSignals.size(); ++i) ::sigaction(kSignals[i], &before_[i], nullptr);
  if (interruption().signal != 0) static_cast<void>(::raise(interruption().signal));
}

// Where the file system allows, the file has no name until then, so that not even SIGKILL leaves a part of it.
void write_whole(const fs::path& path, const std::function<void(int fd)>& write) {
  std::error_code unknown;
  if (fs::exists(path, unknown) && !fs::is_regular_file(path)) return write(open_file(path, O_WRONLY).get());
  const fs::path target = fs::weakly_canonical(fs::absolute(path), unknown);
  if (unknown) fail("cannot write {}: {}", path.string(), unknown.message());
  const fs::path draft = target.parent_path() / formatted("stoker-{:016x}.part", random_u64());
  UniqueFd file(::open(target.parent_path().c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, 0600));
  const bool nameless = static_cast<bool>(file);
  if (!nameless) file.reset(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file) fail_errno("cannot write {}", path.string());

  const UniqueFd output = duplicate(file.get());
  const EndsOnSignal guard(output.get());
  const Finally tidy([&draft] { ::unlink(draft.c_str()); });
  write(output.get());
  if (::fsync(file.get()) != 0) fail_errno("cannot write {}", path.string());
  if (nameless && give_name(file, target)) return;
  if ((nameless && !give_name(file, draft)) || ::rename(draft.c_str(), target.c_str()) != 0) {
    fail_errno("cannot write {}", path.string());
  }
}

}  // namespace stoker::snapshot_cli
