#pragma once

#include <functional>
#include <string_view>

#include "base/file.h"

namespace stoker {

// Gives the last `count` lines of a LogFile (all of them if 0), its previous file included. With `follow` it then gives
// new lines for ever, across rotations. Lines that `wanted` refuses are neither given nor counted.
void tail(const fs::path& path, size_t count, bool follow, const std::function<void(std::string_view line)>& on_line,
          const std::function<bool(std::string_view line)>& wanted = {});

}  // namespace stoker
