#pragma once

#include <string>

#include "base/json_node.h"

namespace stoker::bench {

// An SVG picture of a report in the form of as_json(): each row that timed a first token by phases, fastest first.
// It reads only the medians. Throws a bad-input Error if the report is malformed or has no such row.
std::string draw_routes(const JsonNode& report);

}  // namespace stoker::bench
