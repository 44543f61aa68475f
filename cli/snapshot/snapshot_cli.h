#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "ipc/worker_protocol.h"
#include "supervisor/snapshot/retention.h"

// The `stoker snapshot` commands that need no supervisor. Each prints to standard output, for people or as JSON, and
// returns the exit code or throws an Error. Ids may be abbreviated.

namespace stoker::snapshot_cli {

struct Options {
  fs::path store;
  bool json = false;
  // Optional: what this host has now for the names in a snapshot's identity that need no supervisor, such as the driver
  // and the GPU. They count when a command says whether the snapshot can run here.
  std::function<Identity(const SnapshotInfo&)> host_identity;
  // Optional: what each worker of the running config wants of a snapshot, if a supervisor is running.
  std::function<std::optional<std::map<std::string, Identity>>()> configured_identities;
  // For an export with regions of a snapshot that has none saved: those that its worker has now, readable with pread.
  std::function<std::vector<RegionHandle>(const Snapshot&)> live_regions;
};

int list(const Options& options, const std::string& worker = {});  // empty for every worker
int inspect(const Options& options, const std::string& id, bool all_inputs = false);
int verify(const Options& options, const std::string& id);
int diff(const Options& options, const std::string& first_id, const std::string& second_id);
int remove(const Options& options, const std::string& id);
int prune(const Options& options, const Retention& rule, bool dry_run = false);

// A `file` of "-" is standard output or standard input.
int export_to(const Options& options, const std::string& id, const std::string& file, bool with_regions = false);
int import_from(const Options& options, const std::string& file);

}  // namespace stoker::snapshot_cli
