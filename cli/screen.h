#pragma once

#include <string_view>

#include "base/clock.h"

namespace stoker::cli {

// Takes over the terminal on standard output, and gives it back as it was: when it goes, and at SIGINT, SIGQUIT,
// SIGTERM or SIGHUP, which then end the process. There can be one at a time.
class Screen {
 public:
  Screen();
  Screen(Screen&&) = delete;
  ~Screen();

  // What does not fit is cut off.
  void draw(std::string_view text) const;
  // The key that was pressed, or 0 after `limit`.
  char wait_for_key(Duration limit);

 private:
  int keyboard_;  // negative if there is none
};

}  // namespace stoker::cli
