#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/json_fwd.h"
#include "ipc/worker_protocol.h"
#include "supervisor/records/state_folder.h"
#include "supervisor/snapshot/store.h"

// The commands that talk to a supervisor, read its records or examine its host. Each prints to standard output, or
// throws an Error.

namespace stoker::cli {

struct Target {
  StateFolder state;
  bool json = false;
};

struct TailFlags {
  size_t lines = 0;  // 0 for all
  bool follow = false;
};

// Prints `json` or `text`, as the target asks.
void report(const Target& target, const Json& json, const std::string& text);

// Here and in events(), an empty `worker` stands for all.
void status(const Target& target, const std::string& worker, bool verbose);
// Redraws until the user quits. As JSON, or when standard output is no terminal, it reports once.
void top(const Target& target);
// False if this host has no route at all.
bool doctor(const Target& target);
// "start", "stop", "park" or "wake"
void operate(const Target& target, const std::string& command, const std::string& worker);
// With `cold`, the new replicas come from no snapshot or spare.
void restart(const Target& target, const std::string& worker, bool cold);
void scale(const Target& target, const std::string& worker, int replicas);
void migrate(const Target& target, const std::string& worker, const std::string& device, bool force);
void drain(const Target& target, const std::string& device);
void create_snapshot(const Target& target, const std::string& worker);
void restore_snapshot(const Target& target, const std::string& id);
// With `exec`, the supervisor then becomes this very program.
void reload(const Target& target, bool exec);
// This host's GPU and driver, in place of those that a snapshot was taken with. Empty for one from the CPU.
Identity host_identity(const SnapshotInfo& info);
// The identity that each worker of the running supervisor wants of a snapshot; it is empty until the worker has been
// started. Nothing if no supervisor answers soon.
std::optional<std::map<std::string, Identity>> configured_identities(const Target& target);
// Copies of the regions that the snapshot's worker has now, from its supervisor.
std::vector<RegionHandle> live_regions(const Target& target, const Snapshot& snapshot);
// Returns once the supervisor has exited.
void shut_down(const Target& target);
void logs(const Target& target, const std::string& worker, const TailFlags& flags);
void events(const Target& target, const std::string& worker, const TailFlags& flags);

}  // namespace stoker::cli
