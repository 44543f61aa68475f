#pragma once

#include <string>

#include "base/error.h"
#include "supervisor/async/loop.h"
#include "supervisor/snapshot/criu.h"

namespace stoker {

// For a command that reports once: a check that gave no verdict is a reason like any other.
inline std::string why_no_snapshots_now(EventLoop& loop) {
  try {
    return loop.run(why_no_snapshots());
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace stoker
