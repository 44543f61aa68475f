#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/background.h"
#include "supervisor/snapshot/store.h"

// A store's folders on disk, and the locks that let several processes share them. All of it blocks.

namespace stoker {

inline constexpr std::string_view kManifestFile = "manifest.json";
inline constexpr std::string_view kImageFolder = "image";
inline constexpr std::string_view kRegionsFolder = "regions";
inline constexpr std::string_view kRegionListFile = "list.json";  // in that folder
inline constexpr uint64_t kMaxManifestBytes = uint64_t{64} << 20;

// Empty if only this user and root can have written to `path`.
std::string why_untrusted(const fs::path& path);

// Creates the store's folder, owner-only, if there is none.
void make_store(const fs::path& store);

// Nothing if it has been removed.
std::optional<Snapshot> read_snapshot(const fs::path& folder);
// Empty if it has no saved regions. Throws an Error if their list is damaged.
std::vector<SavedRegion> read_region_list(const fs::path& folder, const Manifest& manifest);

bool was_removed(const fs::path& folder);
void remove_folder(const fs::path& folder);
// If the snapshot has been removed, waits for its last reader, and frees its name.
void finish_removal(const fs::path& folder);
void mark_set_aside(const fs::path& folder, std::string_view reason);
void record_origin(const fs::path& folder, Origin origin);
// A pin lasts as long as its descriptor. It is empty in a read-only store.
UniqueFd pin_folder(const fs::path& folder);
// Nothing if the snapshot is pinned. Otherwise pin_folder() waits while the descriptor is open.
std::optional<UniqueFd> lock_out_pins(const fs::path& folder);
void sweep_folders(const fs::path& store);

// A snapshot that is being written. Nobody lists it, and it is deleted unless it is published.
class Draft {
 public:
  // Throws an Error if the disk has less than `bytes` free.
  Draft(const SnapshotStore& store, uint64_t bytes);
  Draft(Draft&&) = delete;
  ~Draft() { discard(); }

  const fs::path& folder() const { return folder_; }
  fs::path image() const { return folder_ / kImageFolder; }

  // Makes everything durable and then visible, under the manifest's id.
  Snapshot publish(std::string_view manifest_text);
  // Nothing if that id is taken, and then it stays a draft.
  std::optional<Snapshot> try_publish(std::string_view manifest_text);
  // Moves its regions, if any, to a leased snapshot, unless that has some.
  void give_regions_to(const Snapshot& snapshot) const;

  void discard() noexcept;

 private:
  fs::path regions() const { return folder_ / kRegionsFolder; }

  fs::path folder_;  // empty once published
  UniqueFd lock_;
};

class Removed : public Error {
 public:
  explicit Removed(const std::string& id) : Error(formatted("snapshot {} has been removed", id)) {}
};

// Keeps a snapshot's files in place while they are read, even if it is removed meanwhile.
class Lease {
 public:
  // Throws Removed if that has happened already.
  explicit Lease(const Snapshot& snapshot);
  Lease(Lease&&) = delete;
  ~Lease() { release(); }

  // Throws Removed, for the manifest alone is not kept.
  std::string manifest_text() const;
  void release() noexcept;

 private:
  fs::path folder_;
  UniqueFd lock_;
};

// For a Draft or Lease that a task holds: a cancellation must not make the loop delete gigabytes.
template <typename T>
std::shared_ptr<T> freed_off_the_loop(std::unique_ptr<T> owned) {
  return {owned.release(), [](T* object) { clean_up_in_background([object] { delete object; }); }};
}

}  // namespace stoker
