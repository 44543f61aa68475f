#pragma once

#include "worker/text/jinja/builtins.h"

namespace stoker::jinja {

// Python's `pattern % values`, for %s, %d, %f, %.2f and their named forms such as %(key)s.
Value format_percent(const Value& pattern, const Value& values);

// Python's `pattern.format(...)`, for {}, {0} and {key}.
Value format_braces(const Value& pattern, const Arguments& arguments);

}  // namespace stoker::jinja
