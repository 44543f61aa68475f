#pragma once

#include <string>

namespace stoker {

// While one of these exists, logging never waits for whoever reads standard error. If that is a pipe, socket or
// terminal, a thread writes the lines. It queues up to 1 MiB of them, drops the rest, and then says how many it
// dropped.
class BackgroundLogging {
 public:
  BackgroundLogging();
  BackgroundLogging(BackgroundLogging&&) = delete;
  ~BackgroundLogging();

  // Waits for the queue to be written, but for no more than a second. The destructor does this too.
  static void flush();
};

// What log_line() ends in. Any thread may call.
void write_to_log(const std::string& line);

}  // namespace stoker
