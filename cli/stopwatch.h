#pragma once

#include <string>
#include <thread>

namespace stoker::cli {

// While it lives, shows on standard error how long something has been going on. It shows nothing for the first second,
// or if that is no terminal.
class Stopwatch {
 public:
  explicit Stopwatch(const std::string& activity);

 private:
  std::jthread thread_;
};

}  // namespace stoker::cli
