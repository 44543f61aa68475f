#include "supervisor/snapshot/retention.h"

#include <map>
#include <tuple>

#include "base/hash.h"
#include "supervisor/snapshot/folders.h"

namespace stoker {
namespace {

// The worker, the type of GPU and the CPU's architecture.
using Group = std::tuple<std::string, std::string, std::string>;

Group group_of(const Manifest& manifest) {
  const Identity& identity = manifest.info.identity;
  return {manifest.info.worker, identity.contains("GPU") ? identity.at("GPU") : "", manifest.host.machine};
}

Digest version_of(const Manifest& manifest) {
  std::string text;
  for (const auto& [name, value] : manifest.info.identity) {
    if (name != "device") text += name + '\0' + value + '\0';
  }
  for (const FileStamp& file : *manifest.files) text += file.path + '\0' + file.checksum + '\0';
  return hash_text(text);
}

}  // namespace

std::vector<Snapshot> expired(const std::vector<Snapshot>& snapshots, const Retention& rule,
                              WallClock::time_point now) {
  std::map<Group, size_t> kept;
  std::vector<Snapshot> going;
  for (const Snapshot& snapshot : snapshots) {
    if (snapshot.newer_format || (!rule.worker.empty() && snapshot.manifest.info.worker != rule.worker)) continue;
    const bool usable = snapshot.damage.empty() && snapshot.set_aside.empty();
    if (usable && kept[group_of(snapshot.manifest)]++ < rule.keep) continue;
    if (now - snapshot.manifest.created >= rule.older_than) going.push_back(snapshot);
  }
  return going;
}

std::vector<Snapshot> superseded(const std::vector<Snapshot>& snapshots, const std::string& worker) {
  constexpr size_t kSuccessors = 2;
  std::map<Group, std::map<Digest, size_t>> newer;  // how many snapshots each version has
  std::vector<Snapshot> going;
  for (const Snapshot& snapshot : snapshots) {
    if (!snapshot.damage.empty() || snapshot.manifest.info.worker != worker) continue;
    std::map<Digest, size_t>& versions = newer[group_of(snapshot.manifest)];
    const size_t of_same_version = versions[version_of(snapshot.manifest)]++;
    const size_t other_versions = versions.size() - 1;
    if (snapshot.origin == Origin::kAutomatic && (other_versions >= kSuccessors || of_same_version >= kSuccessors)) {
      going.push_back(snapshot);
    }
  }
  return going;
}

std::vector<Snapshot> remove_unused(const SnapshotStore& store, std::vector<Snapshot> snapshots, bool dry_run) {
  if (!dry_run) store.sweep();
  std::erase_if(snapshots, [&](const Snapshot& snapshot) {
    const std::optional<UniqueFd> no_new_pins = lock_out_pins(snapshot.path);
    if (no_new_pins && !dry_run) store.remove(snapshot);
    return !no_new_pins;
  });
  return snapshots;
}

}  // namespace stoker
