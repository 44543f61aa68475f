#pragma once

#include <cstdint>
#include <string>

#include "worker/backends/backend.h"

namespace stoker {

// Runs one fixed prefill and one decode step on kCanaryPage, and sums up their results in one short line. No step
// may be in flight. With a prefill lane, each lane runs one of the two.
std::string run_canary(Backend& backend, const BackendLimits& limits, int32_t vocab, Backend* prefill_lane = nullptr);

}  // namespace stoker
