#pragma once

#include <sys/types.h>

#include <vector>

#include "supervisor/async/task.h"
#include "supervisor/process/sandbox.h"
#include "supervisor/snapshot/inputs.h"
#include "supervisor/snapshot/store.h"

namespace stoker {

struct DumpRequest {
  SnapshotInfo info;
  std::vector<fs::path> depends_on;  // files, or folders of them; the files that the processes map are added
  std::vector<pid_t> gpu_pids;       // those that the driver has checkpointed, for gpu_pids() after a restore
  Origin origin = Origin::kUser;
  Inputs inputs;  // of a watched program; its temporary files move into the snapshot
};

// Writes an isolated sandbox's processes to a new snapshot, which ends them. They must have detached their regions and
// been checkpointed by the driver. After a failure the store is as it was, and the processes may or
// may not be alive. A cancellation leaves a whole snapshot or nothing.
Task<Snapshot> dump_snapshot(Sandbox& sandbox, SnapshotStore store, DumpRequest request);

}  // namespace stoker
