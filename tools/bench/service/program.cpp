#include "tools/bench/service/program.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace stoker::bench {

Program::Program(std::unique_ptr<Sandbox> sandbox, OutputReader::OnLine on_line)
    : sandbox_(std::move(sandbox)),
      output_(sandbox_->take_output(),
              [this, on_line = std::move(on_line)](const std::string& line) {
                if (on_line) on_line(line);
                changed_.notify_all();
              }),
      watching_(await_exit()) {}

Task<> Program::await_exit() {
  status_ = co_await sandbox_->exited();
  output_.finish();
  changed_.notify_all();
}

void Program::require_running(Instant deadline, std::string_view goal) const {
  if (status_) fail("the process {} and did not {}{}", status_->describe(), goal, last_words());
  if (Clock::now() >= deadline) fail("the process did not {} in time{}", goal, last_words());
}

std::string Program::last_words() const {
  constexpr ptrdiff_t kQuotedLines = 5;
  const std::deque<std::string>& lines = output_.last_lines();
  if (lines.empty()) return "";
  return "; its last output: " + join({lines.end() - std::min(kQuotedLines, std::ssize(lines)), lines.end()}, " | ");
}

Task<> Program::end() {
  sandbox_->kill();
  co_await sandbox_->gone();
}

}  // namespace stoker::bench
