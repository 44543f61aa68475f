#pragma once

#include <string>
#include <string_view>

#include "base/file.h"

namespace stoker {

// Where a supervisor keeps things. It is only a path.
class StateFolder {
 public:
  // `flag` if it is not empty, else $STOKER_STATE_DIR, $XDG_STATE_HOME/stoker or ~/.local/state/stoker. The
  // snapshots are in `snapshots_flag`, else in $STOKER_SNAPSHOT_DIR, else in the folder itself.
  static StateFolder choose(std::string_view flag, std::string_view snapshots_flag = {});

  explicit StateFolder(fs::path root) : root_(std::move(root)), snapshots_(root_ / "snapshots") {}

  const fs::path& root() const { return root_; }
  const fs::path& snapshots() const { return snapshots_; }
  fs::path parked() const { return root_ / "parked"; }
  fs::path control_socket() const { return root_ / "control.sock"; }
  fs::path events() const { return root_ / "events.jsonl"; }
  fs::path access_log() const { return root_ / "access.jsonl"; }
  fs::path log(const std::string& worker) const { return root_ / "logs" / (worker + ".log"); }
  // Holds the worker's command, if that has turned out to be unfit for slabs.
  fs::path unfit_for_slabs(const std::string& worker) const { return root_ / "no-slabs" / worker; }
  fs::path tuning(const std::string& worker) const { return root_ / "tuning" / (worker + ".toml"); }

  // Creates the folder, owner-only, and claims it for as long as the descriptor is open. Throws an Error if another
  // supervisor has it.
  UniqueFd claim() const;

 private:
  fs::path root_;
  fs::path snapshots_;
};

}  // namespace stoker
