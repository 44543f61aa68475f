#pragma once

#include <algorithm>

#include "config/config.h"

namespace stoker {

// `max_step_tokens`, or its default: enough to fill a GPU's tensor cores, and on the CPU few enough that a long prompt
// does not stall other streams.
inline int step_tokens(const EngineConfig& engine, bool on_gpu) {
  return engine.max_step_tokens != 0 ? engine.max_step_tokens : std::max(on_gpu ? 2048 : 256, engine.max_sequences);
}

}  // namespace stoker
