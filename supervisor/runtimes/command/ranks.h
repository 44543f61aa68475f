#pragma once

#include <map>
#include <string>
#include <vector>

#include "config/config.h"

// What a command of several ranks needs if it is to be checkpointed. See docs/reference/ranks.md.

namespace stoker {

// A variable that such a command gets, unless its `env` or the supervisor's environment has it.
struct RankSetting {
  std::string variable;
  std::string value;
  std::string switches_off;  // for `status`; empty if the program loses nothing
};

std::vector<RankSetting> settings_for_ranks(const CommandConfig& command);

}  // namespace stoker
