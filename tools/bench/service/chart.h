#pragma once

#include <string>

// The chart of `--svg`, which chart.py draws with the `python3` on PATH and its Matplotlib.

namespace stoker::bench {

// Throws a bad-input Error that says what to install, unless a chart can be drawn here.
void require_plotting();

// An SVG picture of a report in the form of as_json(). Throws a bad-input Error, which starts with `source`, if the
// report is malformed or has no row that timed a first token.
std::string draw_routes(const std::string& report, const std::string& source);

}  // namespace stoker::bench
