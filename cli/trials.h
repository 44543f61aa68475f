#pragma once

#include <string>
#include <vector>

#include "config/config.h"

namespace stoker::cli {

// What came of trying one thing on this host.
struct Finding {
  std::string name;
  bool ok = true;
  std::string detail;
  std::string fix;           // if it is not ok
  std::vector<Route> costs;  // the routes that it takes away
};

// Tries what the routes need, on small processes of its own. Its files go where `state_folder` is or would be, and
// are removed.
std::vector<Finding> try_host(const fs::path& state_folder);

}  // namespace stoker::cli
