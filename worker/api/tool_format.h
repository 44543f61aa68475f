#pragma once

#include "worker/api/plan.h"
#include "worker/text/chat_template.h"

namespace stoker {

// The format in which a chat template asks the model to call tools, if it is one that can be read.
ToolFormat tool_format_of(const ChatTemplate& chat_template);

}  // namespace stoker
