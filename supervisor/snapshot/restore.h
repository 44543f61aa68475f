#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "base/phases.h"
#include "supervisor/async/task.h"
#include "supervisor/process/sandbox.h"
#include "supervisor/snapshot/rebind.h"
#include "supervisor/snapshot/store.h"

namespace stoker {

// Brings a snapshot's processes back in a new sandbox, with new channels and a new output pipe. They run no
// instruction until the whole image has been verified. Any number of copies can run at once. The caller has asked
// why_stale(), and `phases` must outlive the task.
//
// If the snapshot remembers a port (SnapshotInfo::port), the copy listens on `port` instead. A spare leaves to the
// replicas the addresses that other programs may know.
//
// A bad-input Error means that the image is corrupt, and it has been set aside. After any other Error another try may
// work; Occupied says that another process is in the way. The outcome is added to the snapshot's history.
Task<std::unique_ptr<Sandbox>> restore_snapshot(SnapshotStore store, Snapshot snapshot, Phases& phases,
                                                uint16_t port = 0, bool is_spare = false);

// The restored processes that were DumpRequest::gpu_pids, as the supervisor sees them.
std::vector<pid_t> gpu_pids(const Snapshot& snapshot, const Sandbox& restored);

}  // namespace stoker
