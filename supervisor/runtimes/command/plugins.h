#pragma once

#include <map>
#include <string>

#include "config/config.h"

namespace stoker {

// Adds an entry to a variable that holds a list, which a program otherwise inherits from the supervisor.
void append_to_list(std::map<std::string, std::string>& env, const char* name, char separator,
                    const std::string& entry);

// Has a recognised engine load the plug-in with which its streams are continued.
void add_plugin(const CommandConfig& command, std::map<std::string, std::string>& env);

}  // namespace stoker
