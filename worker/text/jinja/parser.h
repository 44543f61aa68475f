#pragma once

#include <string_view>

#include "worker/text/jinja/syntax.h"

namespace stoker::jinja {

// Parses Jinja. A construct that docs/reference/text.md does not list fails when a rendering reaches it. Wrong syntax
// throws a bad-input Error that starts with the line.
Block parse(std::string_view source);

}  // namespace stoker::jinja
