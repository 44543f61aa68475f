#pragma once

#include <string>

#include "worker/api/field.h"
#include "worker/api/request.h"

// The answers of /tokenize and /detokenize, in vLLM's shapes. Both throw a RequestError.

namespace stoker {

std::string tokenize(const ServedModel& model, const RequestLimits& limits, const Field& body);
std::string detokenize(const ServedModel& model, const Field& body);

}  // namespace stoker
