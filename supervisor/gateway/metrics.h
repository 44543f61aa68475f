#pragma once

#include <string>
#include <string_view>

#include "base/json_fwd.h"
#include "supervisor/gateway/store_size.h"
#include "supervisor/gateway/traffic.h"
#include "supervisor/http/server.h"

namespace stoker {

inline constexpr std::string_view kMetricsType = "text/plain; version=0.0.4; charset=utf-8";

// The supervisor's status and the front door's own figures, in Prometheus's text format.
std::string render_metrics(const Json& status, const Traffic& traffic, const HttpServer& server,
                           const std::optional<StoreSize::Size>& store);

}  // namespace stoker
