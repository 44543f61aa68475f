#pragma once

#include "supervisor/daemon/supervisor.h"
#include "supervisor/http/exchange.h"

namespace stoker {

// Answers one HTTP request: itself, or through the worker that the request is for.
Task<> answer_request(Supervisor& supervisor, Exchange& exchange);

}  // namespace stoker
