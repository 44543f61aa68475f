#pragma once

#include "ipc/engine_protocol.h"
#include "worker/engine/worker.h"

namespace stoker {

// `stoker-worker load`: creates whichever of the two regions does not exist, and ends the process.
[[noreturn]] void load(WorkerLibrary& worker, const EngineSetup& setup);

}  // namespace stoker
