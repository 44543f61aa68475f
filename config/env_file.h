#pragma once

#include <map>
#include <string>
#include <string_view>

namespace stoker {

// Reads lines of NAME=VALUE, in the syntax that dotenv files, Compose and systemd share. Throws a bad-input Error that
// gives the line's number but never its text, which may be a secret.
std::map<std::string, std::string> parse_env_file(std::string_view text);

}  // namespace stoker
