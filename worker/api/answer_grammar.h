#pragma once

#include "worker/api/conversation.h"

namespace stoker {

// Gives the plan its tools and, if the request limits the answer, its grammar. The plan must have its tool format and
// its thinking already. Throws a RequestError.
void plan_answer(const ServedModel& model, const Conversation& conversation, const Field& body, Plan& plan);

}  // namespace stoker
