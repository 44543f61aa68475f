#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/fd.h"
#include "supervisor/async/task.h"

namespace stoker {

// The protocols of sd_notify(3) and sd_listen_fds(3). In a process that systemd did not start, they do nothing.
class Systemd {
 public:
  // Takes systemd's variables out of the environment, where workers would find them, so no other thread may be running.
  // Throws a bad-input Error if a socket that was handed over is not a TCP listener.
  Systemd();

  std::vector<UniqueFd> take_listeners() { return std::move(listeners_); }

  // What an exec of this process needs in its environment, as NAME=VALUE.
  std::vector<std::string> variables() const;

  // Never waits. A message that cannot be sent is logged.
  void notify(std::string_view message) const;

  // Runs until it is cancelled, so that the watchdog bites only if the loop stands still.
  Task<> feed_watchdog() const;

 private:
  std::string address_;
  UniqueFd socket_;
  Duration watchdog_limit_{};
  std::vector<UniqueFd> listeners_;
};

}  // namespace stoker
