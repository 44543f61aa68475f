#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/file.h"
#include "supervisor/snapshot/manifest.h"

namespace stoker {

enum class Origin : uint8_t {
  kUser,       // a user created or imported it, or a Stoker that did not record origins wrote it
  kAutomatic,  // a supervisor took it by itself, and may remove it when it is superseded
};

struct Snapshot {
  std::string id;
  fs::path path;
  uint64_t bytes = 0;         // with its saved regions
  Manifest manifest;          // mostly empty if it could not be read
  std::string damage;         // why the manifest cannot be read or trusted, if so
  bool newer_format = false;  // then `damage` says so, but a newer Stoker may be using it
  std::string set_aside;      // why this host has set it aside, if it has
  std::vector<SavedRegion> saved_regions;
  Origin origin = Origin::kUser;
  std::shared_ptr<UniqueFd> pin;  // see SnapshotStore::pin()
};

struct RestoreRecord {
  WallClock::time_point time;
  Duration took{};
  std::string error;  // empty if it worked
};

// A folder of snapshots, which several supervisors may share. It is only a path: copy it freely, to any thread. Its
// calls touch the disk, so the loop makes them through in_thread().
class SnapshotStore {
 public:
  // Touches nothing. The folder is made, owner-only, for the first snapshot.
  explicit SnapshotStore(const fs::path& folder);

  const fs::path& folder() const { return folder_; }

  // Newest first, unusable ones too. Throws an Error if others could have written to the store.
  std::vector<Snapshot> list() const;

  // By id or unique prefix. Throws an Error if there is none, or more than one.
  Snapshot find(std::string_view id) const;

  // It goes from the list at once. Restores that have begun finish first, and the last of them frees the space.
  void remove(const Snapshot& snapshot) const;

  // Marks it as in use, for as long as any copy of `snapshot` lives. No process prunes a snapshot that is in use.
  void pin(Snapshot& snapshot) const;

  // This host never restores it again. Other hosts that share the store still do.
  void set_aside(const Snapshot& snapshot, std::string_view reason) const;

  // The history is a convenience: on a full or read-only disk nothing is recorded, and nothing is thrown.
  void record_restore(const Snapshot& snapshot, const RestoreRecord& record) const;
  std::vector<RestoreRecord> history(const Snapshot& snapshot) const;  // oldest first

  // Deletes what dead writers and readers left behind. Writing or removing a snapshot does this too.
  void sweep() const;

 private:
  fs::path folder_;
};

}  // namespace stoker
