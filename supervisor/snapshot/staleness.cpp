#include "supervisor/snapshot/staleness.h"

#include <algorithm>

#include "base/format.h"
#include "base/text.h"
#include "supervisor/snapshot/dependencies.h"

namespace stoker {
namespace {

void add_differences(const Identity& then, const Identity& now, std::vector<std::string>& reasons) {
  for (const auto& [name, value] : then) {
    const auto found = now.find(name);
    if (name.starts_with(kVariableSign)) {
      if (found == now.end()) reasons.push_back(formatted("was taken with {}, which is no longer set", name));
      if (found != now.end() && found->second != value) reasons.push_back("was taken with another value of " + name);
    } else if (found == now.end()) {
      reasons.push_back(formatted("was taken with {} {}, now there is none", name, value));
    } else if (found->second != value) {
      reasons.push_back(formatted("was taken with {} {}, now it is {}", name, value, found->second));
    }
  }
  for (const auto& [name, value] : now) {
    if (then.contains(name)) continue;
    reasons.push_back(
        formatted("was taken with no {}, now it is {}", name, name.starts_with(kVariableSign) ? "set" : value));
  }
}

std::string how_the_cpu_differs(const HostFacts& then) {
  const HostFacts& host = this_host();
  if (then.machine != host.machine)
    return formatted("was taken on {}, and this host is {}", then.machine, host.machine);
  std::vector<std::string> lacking;
  for (const std::string& feature : then.cpu_features) {
    if (std::ranges::find(host.cpu_features, feature) == host.cpu_features.end()) lacking.push_back(feature);
  }
  return lacking.empty() ? "" : formatted("was taken on a CPU with {}, which this one lacks", join(lacking, ", "));
}

// A restore brings back the numbers, and the name may have come to mean others.
std::string how_the_user_differs(const Manifest& manifest) {
  const auto user = manifest.info.identity.find(kUserName);
  if (user == manifest.info.identity.end()) return {};
  try {
    const Credentials now = find_account(user->second).credentials;
    if (now == manifest.credentials) return {};
    return formatted("was taken when user {} had {}; now it has {}", user->second, manifest.credentials.describe(),
                     now.describe());
  } catch (const Error& error) {
    return formatted("was taken as user {}, and {}", user->second, error.what());
  }
}

// The files, which may have to be read, are looked at only until there are `enough` reasons.
std::vector<std::string> find_reasons(const Snapshot& snapshot, const Identity& identity, size_t enough) {
  if (!snapshot.damage.empty()) return {"cannot be used: " + snapshot.damage};
  const Manifest& manifest = snapshot.manifest;
  std::vector<std::string> reasons;
  if (!snapshot.set_aside.empty()) reasons.push_back("was set aside: " + snapshot.set_aside);
  add_differences(manifest.info.identity, identity, reasons);
  reasons.push_back(how_the_cpu_differs(manifest.host));
  reasons.push_back(how_the_user_differs(manifest));
  std::erase(reasons, "");
  if (reasons.size() >= enough) return {one_line(reasons.front())};
  for (const FileStamp* file : touched_among(*manifest.files)) {
    if (reasons.size() >= enough) break;
    const std::string change = how_changed(*file);
    if (!change.empty()) reasons.push_back(formatted("depends on {}, which {}", file->path, change));
  }
  for (std::string& reason : reasons) reason = one_line(reason);
  return reasons;
}

}  // namespace

std::string why_stale(const Snapshot& snapshot, const Identity& identity) {
  const std::vector<std::string> reasons = find_reasons(snapshot, identity, 1);
  return reasons.empty() ? "" : reasons.front();
}

std::string why_stale(const Snapshot& snapshot) { return why_stale(snapshot, snapshot.manifest.info.identity); }

std::vector<std::string> every_reason_why_stale(const Snapshot& snapshot, const Identity& identity) {
  return find_reasons(snapshot, identity, SIZE_MAX);
}

}  // namespace stoker
