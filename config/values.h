#pragma once

#include <string>
#include <string_view>

#include "config/config.h"

// Parsers of single values that only a file has; those that flags share are in config.h. They throw a bad-input Error.

namespace stoker {

int parse_signal(std::string_view text);            // "SIGINT", "int", "2"
std::string parse_url_path(std::string_view text);  // "/v1/models?all=1"

// "/embed/" gives "/embed".
std::string parse_path_prefix(std::string_view text);

std::string parse_origin(std::string_view text);  // "https://example.com", "*"
Network parse_network(std::string_view text);     // "10.0.0.0/8", "::1"

}  // namespace stoker
