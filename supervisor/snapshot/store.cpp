#include "supervisor/snapshot/store.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <tuple>

#include "base/error.h"
#include "base/text.h"
#include "base/units.h"
#include "supervisor/process/procfs.h"
#include "supervisor/snapshot/folders.h"

namespace stoker {
namespace {

using std::chrono::microseconds;

// A line for each restore: when, how long, both in microseconds, and the error if any, with tabs between.
constexpr std::string_view kHistoryFile = "history";
constexpr uint64_t kMaxHistoryBytes = 256 * kKiB;

// False if the store does not exist yet.
bool check_store(const fs::path& folder) {
  if (::access(folder.c_str(), F_OK) != 0 && errno == ENOENT) return false;
  const std::string reason = why_untrusted(folder);
  if (!reason.empty()) fail("cannot use the snapshot store: {}; it must be yours alone, with mode 700", reason);
  return true;
}

std::vector<fs::path> snapshot_folders(const fs::path& store, std::string_view prefix) {
  std::vector<fs::path> folders;
  if (!check_store(store)) return folders;
  std::error_code error;
  for (fs::directory_iterator entry(store, error), end; entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (is_snapshot_id(name) && name.starts_with(prefix) && !was_removed(entry->path())) folders.push_back(*entry);
  }
  if (error) fail("cannot read the snapshot store {}: {}", store.string(), error.message());
  return folders;
}

std::optional<microseconds> to_microseconds(std::string_view text) {
  const microseconds value(to_number(text).value_or(-1));
  if (value.count() < 0 || value > std::chrono::floor<microseconds>(Duration::max())) return std::nullopt;
  return value;
}

}  // namespace

SnapshotStore::SnapshotStore(const fs::path& folder) : folder_(fs::absolute(folder)) {}

std::vector<Snapshot> SnapshotStore::list() const {
  std::vector<Snapshot> snapshots;
  for (const fs::path& folder : snapshot_folders(folder_, "")) {
    if (std::optional<Snapshot> snapshot = read_snapshot(folder)) snapshots.push_back(std::move(*snapshot));
  }
  std::ranges::sort(snapshots, [](const Snapshot& a, const Snapshot& b) {
    return std::tie(a.manifest.created, a.id) > std::tie(b.manifest.created, b.id);
  });
  return snapshots;
}

Snapshot SnapshotStore::find(std::string_view id) const {
  if (id.empty()) fail_input("a snapshot's id cannot be empty");
  const std::vector<fs::path> matches = snapshot_folders(folder_, to_lower(id));
  if (matches.size() > 1) {
    fail("{} snapshots begin with {}, such as {} and {}; give more digits", matches.size(), id,
         matches[0].filename().string(), matches[1].filename().string());
  }
  std::optional<Snapshot> found = matches.empty() ? std::nullopt : read_snapshot(matches.front());
  if (!found) fail("there is no snapshot {} in {}", one_line(id), folder_.string());
  return std::move(*found);
}

void SnapshotStore::remove(const Snapshot& snapshot) const {
  remove_folder(folder_ / snapshot.id);
  sweep();
}

void SnapshotStore::pin(Snapshot& snapshot) const {
  snapshot.pin = std::make_shared<UniqueFd>(pin_folder(folder_ / snapshot.id));
}

void SnapshotStore::set_aside(const Snapshot& snapshot, std::string_view reason) const {
  mark_set_aside(folder_ / snapshot.id, reason);
}

void SnapshotStore::record_restore(const Snapshot& snapshot, const RestoreRecord& record) const {
  const fs::path file = folder_ / snapshot.id / kHistoryFile;
  try {
    const UniqueFd fd = open_file(file, O_WRONLY | O_CREAT | O_APPEND);
    write_all(fd.get(),
              formatted("{}\t{}\t{}\n", std::chrono::floor<microseconds>(record.time.time_since_epoch()).count(),
                        std::chrono::floor<microseconds>(record.took).count(), one_line(record.error)),
              file.string());
    if (size_of(fd.get()) <= kMaxHistoryBytes) return;
    const std::string all = read_file(file);
    write_file_atomically(file, std::string_view(all).substr(all.find('\n', all.size() / 2) + 1));
  } catch (const Error&) {
    return;
  }
}

std::vector<RestoreRecord> SnapshotStore::history(const Snapshot& snapshot) const {
  const std::string text = read_if_present(folder_ / snapshot.id / kHistoryFile);
  std::vector<RestoreRecord> records;
  for (const std::string_view line : split(text, '\n')) {
    const std::vector<std::string_view> fields = split(line, '\t');
    if (fields.size() < 3) continue;
    const auto time = to_microseconds(fields[0]);
    const auto took = to_microseconds(fields[1]);
    const std::string error(fields[2].begin(), line.end());  // it may hold tabs
    if (time && took) records.push_back({WallClock::time_point(*time), *took, error});
  }
  return records;
}

void SnapshotStore::sweep() const {
  if (check_store(folder_)) sweep_folders(folder_);
}

}  // namespace stoker
