#pragma once

#include "worker/api/conversation.h"

namespace stoker {

// Reads the body of /v1/chat/completions.
Conversation read_chat(const Field& body, ToolFormat format, int max_json_depth);

}  // namespace stoker
