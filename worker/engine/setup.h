#pragma once

#include "ipc/engine_protocol.h"
#include "worker/backends/backend.h"

namespace stoker {

inline bool runs_on_cpu(const EngineSetup& setup) { return setup.device.starts_with("cpu"); }

inline BackendLimits backend_limits(const EngineSetup& setup) {
  return {setup.max_sequences, setup.max_step_tokens, setup.max_context};
}

}  // namespace stoker
