#pragma once

#include <string>
#include <string_view>

#include "base/json_fwd.h"

namespace stoker {

inline constexpr std::string_view kMetricsType = "text/plain; version=0.0.4; charset=utf-8";

// Supervisor::status() in Prometheus's text format.
std::string render_metrics(const Json& status);

}  // namespace stoker
