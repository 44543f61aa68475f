#pragma once

#include <string_view>

#include "base/json_fwd.h"
#include "worker/text/jinja/value.h"

namespace stoker::jinja {

// JSON comes from requests, so its strings are marked.
Value from_json(const Json& json);
Value from_json_text(std::string_view text);

}  // namespace stoker::jinja
