#pragma once

#include <cstdint>
#include <string>

#include "base/json_fwd.h"

// What the commands report as JSON, for people. Control characters in it are escaped.

namespace stoker {

enum class Detail : uint8_t { kBrief, kVerbose };  // verbose adds memory, every route with its cost, and phases

std::string render_status(const Json& status, Detail detail);
std::string render_worker(const Json& worker, Detail detail);  // one of a status's
std::string render_overview(const Json& overview);             // of `stoker top`
std::string render_plan(const Json& plan);                     // one worker of `stoker check`
std::string render_diagnosis(const Json& diagnosis);           // of `stoker doctor`

}  // namespace stoker
