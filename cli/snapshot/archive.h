#pragma once

#include <vector>

#include "ipc/worker_protocol.h"
#include "supervisor/snapshot/checksum.h"
#include "supervisor/snapshot/store.h"

// A snapshot as one zstd-compressed tar stream, for another host. Both calls block, and work on pipes.

namespace stoker {

// Verifies the snapshot on the way, and leaves the archive of a corrupt one unfinished, so that it cannot be imported.
// Of `regions`, those that the snapshot has are included. They are read with pread, and may change meanwhile.
void export_snapshot(const Snapshot& snapshot, const std::vector<RegionHandle>& regions, int fd,
                     const OnProgress& progress);

// Takes only a manifest, perhaps a list of regions, and then exactly the files that these list, verified. Anything else
// is an Error that leaves the store as it was. If the store has this snapshot already, whole, that is returned, with
// the archive's regions if it had none.
Snapshot import_snapshot(const SnapshotStore& store, int fd, const OnProgress& progress);

}  // namespace stoker
