#pragma once

#include <string>

#include "worker/api/conversation.h"

namespace stoker {

// Reads the body of /v1/responses.
Conversation read_responses_input(const Field& body, ToolFormat format, int max_json_depth);

// For Plan::settings.
std::string responses_settings(const Field& body, const Plan& plan);

}  // namespace stoker
