#pragma once

#include "ipc/channel.h"
#include "ipc/engine_protocol.h"
#include "worker/engine/worker.h"

namespace stoker {

// `stoker-worker serve`: warms up, and then serves requests until the supervisor has gone. Without a
// supervisor, as `stoker-worker alone`, it keeps the weights and the KV cache in memory of its own.
void serve(WorkerLibrary& worker, Channel& channel, const EngineSetup& setup);

}  // namespace stoker
