#pragma once

#include <deque>
#include <functional>
#include <string>

#include "base/fd.h"
#include "supervisor/async/loop.h"

namespace stoker {

// Cuts what a process writes to its pipe into lines, and remembers the last few. It takes at most a tenth of
// the loop's time, after a first burst, so a process that floods its output is slowed down and loses no line.
class OutputReader {
 public:
  using OnLine = std::function<void(const std::string& line)>;  // control characters are escaped

  OutputReader(UniqueFd pipe, OnLine on_line);
  OutputReader(OutputReader&&) = delete;

  // Takes in what a process that has ended left in the pipe, an unfinished line included.
  void finish();

  int fd() const { return pipe_.get(); }
  const std::deque<std::string>& last_lines() const { return last_lines_; }

 private:
  void take_turn();
  bool read_some();
  void end_line();

  UniqueFd pipe_;
  OnLine on_line_;
  std::string line_;
  std::deque<std::string> last_lines_;
  Instant rested_at_;  // when the time that reading has taken so far will have been made up for
  Timer rest_;
  FdWatch watch_;
};

}  // namespace stoker
