#pragma once

#include <cstdint>
#include <exception>

#include "ipc/engine_protocol.h"
#include "worker/api/served_model.h"

namespace stoker {

struct RequestLimits {
  int32_t max_context = 0;
  int32_t max_json_depth = 0;
};

// Reads the body of an OpenAI request. Throws a bad-input Error, which is a RequestError if one parameter is at
// fault. Any thread may call.
Parsed parse_request(const ServedModel& model, const RequestLimits& limits, const Parse& request);

// Parsed for a request that needs the model to run, and otherwise the whole answer. Any thread may call.
FromEngine answer_parse(const ServedModel& model, const RequestLimits& limits, const Parse& request);

// The answer, in OpenAI's shape, to a request that failed with `error`: 400 for bad input, else 500.
Refused refusal(uint64_t request, const std::exception& error);

}  // namespace stoker
