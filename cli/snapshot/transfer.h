#pragma once

#include <array>
#include <csignal>
#include <cstdint>
#include <functional>

#include "base/file.h"

// What a long copy needs around it: a sign of progress, and an end that leaves nothing half done.

namespace stoker::snapshot_cli {

// One line on a terminal, which is wiped at the end.
class ProgressLine {
 public:
  explicit ProgressLine(const char* verb);
  ProgressLine(ProgressLine&&) = delete;
  ~ProgressLine();

  void operator()(uint64_t done_bytes, uint64_t all_bytes);

 private:
  const char* verb_;
  bool on_terminal_;
  int shown_percent_ = -1;
};

// While it lives, a signal to end the program puts `fd` at its end, and makes writing to it fail. So the copy cleans up
// as after any error, and the signal takes effect when this goes. A second signal takes effect at once.
class EndsOnSignal {
 public:
  explicit EndsOnSignal(int fd);
  EndsOnSignal(EndsOnSignal&&) = delete;
  ~EndsOnSignal();

 private:
  static constexpr std::array kSignals{SIGHUP, SIGINT, SIGTERM};

  UniqueFd null_;
  std::array<struct sigaction, kSignals.size()> before_{};
};

// A file that takes its name only when it is whole. A device or a named pipe is written as it is.
void write_whole(const fs::path& path, const std::function<void(int fd)>& write);

}  // namespace stoker::snapshot_cli
