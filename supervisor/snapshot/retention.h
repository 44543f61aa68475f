#pragma once

#include <string>
#include <vector>

#include "supervisor/snapshot/store.h"

// Which snapshots a store lets go. The lists are newest first. Each worker's snapshots are counted apart, and so are
// those of each type of GPU and CPU, because unlike hosts may share a store.

namespace stoker {

struct Retention {
  size_t keep = 1;                         // the newest usable snapshots of each worker that stay
  Duration older_than = Duration::zero();  // of the others, only those older than this go
  std::string worker;                      // empty for every worker
};

// What a user's rule lets go. Unusable snapshots do not count towards `keep`, and those of a newer format stay.
std::vector<Snapshot> expired(const std::vector<Snapshot>& snapshots, const Retention& rule, WallClock::time_point now);

// What goes by default: the worker's automatic snapshots for which there are two newer versions, or two newer snapshots
// of the same version. A version is an identity together with the contents of the inputs.
std::vector<Snapshot> superseded(const std::vector<Snapshot>& snapshots, const std::string& worker);

// Removes those of `snapshots` that are not in use, and returns them. A dry run only returns them.
std::vector<Snapshot> remove_unused(const SnapshotStore& store, std::vector<Snapshot> snapshots, bool dry_run = false);

inline std::vector<Snapshot> prune(const SnapshotStore& store, const Retention& rule, bool dry_run = false) {
  return remove_unused(store, expired(store.list(), rule, WallClock::now()), dry_run);
}

}  // namespace stoker
