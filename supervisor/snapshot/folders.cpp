#include "supervisor/snapshot/folders.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <list>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "base/hash.h"
#include "base/text.h"
#include "base/units.h"
#include "supervisor/process/procfs.h"
#include "supervisor/snapshot/checksum.h"

namespace stoker {
namespace {

// Locks are on files, not folders, because only those reach other hosts on NFS. Writers and readers of a folder share
// its lock, and whoever deletes it has the lock alone.
constexpr std::string_view kLockFile = ".lock";
constexpr std::string_view kPinFile = ".in-use";  // whoever pins the snapshot shares its lock
constexpr std::string_view kAutomaticFile = "automatic";
constexpr std::string_view kDraftPrefix = ".draft-";
constexpr std::string_view kRemovedFile = "removed";
constexpr std::string_view kSetAsideFile = "set-aside";  // for every host; with a suffix, for one
constexpr int kReadsOfTheDamaged = 3;

bool is_there(const fs::path& path) { return ::access(path.c_str(), F_OK) == 0; }

bool is_named(const UniqueFd& file, const fs::path& path) {
  struct stat opened{};
  struct stat named{};
  return ::fstat(file.get(), &opened) == 0 && ::lstat(path.c_str(), &named) == 0 && opened.st_ino == named.st_ino;
}

fs::path set_aside_here_file(const fs::path& folder) {
  utsname system{};
  ::uname(&system);
  return folder / formatted("{}-{:016x}", kSetAsideFile, hash_text(system.nodename).low);
}

// Like flock(), but it gives up with EWOULDBLOCK after a while, since the lock's holder may be a stopped process.
bool lock_in_time(const UniqueFd& file, int operation) {
  const Instant deadline = (operation & LOCK_NB) != 0 ? Clock::now() : after(std::chrono::seconds(10));
  while (::flock(file.get(), operation | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK || Clock::now() >= deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

// Empty if it could not be had, and errno says why. A snapshot can be deleted and imported again during the wait, so
// the lock counts only if its file still has the name.
UniqueFd lock_folder(const fs::path& folder, int operation, std::string_view name = kLockFile) {
  const fs::path file = folder / name;
  const int access = (operation & LOCK_EX) != 0 ? O_RDWR : O_RDONLY;
  while (true) {
    UniqueFd lock(::open(file.c_str(), access | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
    if (!lock || !lock_in_time(lock, operation)) return {};
    if (is_named(lock, file)) return lock;
  }
}

fs::path new_draft_in(const fs::path& store) { return store / formatted("{}{:016x}", kDraftPrefix, random_u64()); }

// For a draft or a removed snapshot. The latter gives up its name while it is locked, so that no deletion can reach a
// later import of it. At every step, what is left is something that a sweep takes.
void delete_folder(fs::path folder, int lock_operation) {
  UniqueFd lock = lock_folder(folder, lock_operation);
  if (!lock && (errno == EWOULDBLOCK || errno == ENOENT)) return;
  const bool is_draft = folder.filename().native().starts_with(kDraftPrefix);
  if (!is_draft && is_there(folder / kManifestFile)) return;
  std::error_code left_for_the_next_sweep;
  for (const std::string_view bulk : {kImageFolder, kRegionsFolder}) {
    fs::remove_all(folder / bulk, left_for_the_next_sweep);
  }
  const fs::path remains = new_draft_in(folder.parent_path());
  if (!is_draft && ::rename(folder.c_str(), remains.c_str()) == 0) folder = remains;
  lock.reset();  // NFS keeps an open file's name
  fs::remove_all(folder, left_for_the_next_sweep);
}

void delete_unless_in_use(const fs::path& folder) { delete_folder(folder, LOCK_EX | LOCK_NB); }

uint64_t bytes_under(const fs::path& folder) {
  uint64_t bytes = 0;
  std::error_code vanished;
  for (fs::recursive_directory_iterator entry(folder, vanished), end; entry != end; entry.increment(vanished)) {
    const uint64_t size = entry->file_size(vanished);
    if (!vanished) bytes += size;
  }
  return bytes;
}

std::string read_document(const fs::path& file, std::string_view what) {
  std::error_code missing;
  if (fs::file_size(file, missing) > kMaxManifestBytes) fail("{} is {}", what, missing ? "missing" : "too large");
  for (const fs::path& path : {file.parent_path(), file}) {
    if (const std::string reason = why_untrusted(path); !reason.empty()) throw Error(reason);
  }
  return read_file(file);
}

// Adds the stamps that are in a part of their own. Recent ones are remembered, as every recovery needs them.
Manifest parse_with_stamps(std::string_view text, const fs::path& folder) {
  struct Recent {
    std::mutex mutex;
    std::list<std::pair<std::string, Stamps>> stamps;  // by checksum, the latest first
  };
  constexpr size_t kMostRecent = 32;
  static Recent& recent = *new Recent;  // never destroyed: a cancelled task's thread may be here at exit
  Manifest manifest = parse_manifest(text);
  const auto part = std::ranges::find(manifest.parts, kStampsPart, &Part::name);
  if (part == manifest.parts.end()) return manifest;
  const std::scoped_lock lock(recent.mutex);
  auto found = std::ranges::find(recent.stamps, part->checksum, &std::pair<std::string, Stamps>::first);
  if (found == recent.stamps.end()) {
    verify_parts(folder / kImageFolder, {*part});
    found = recent.stamps.emplace(
        recent.stamps.begin(), part->checksum,
        share(decode_stamps(read_document(folder / kImageFolder / kStampsPart, "its list of inputs"))));
    if (recent.stamps.size() > kMostRecent) recent.stamps.pop_back();
  }
  manifest.files = found->second;
  return manifest;
}

Manifest read_manifest(const fs::path& folder) {
  const std::string text = read_document(folder / kManifestFile, "its manifest");
  if (const std::string reason = why_untrusted(folder / kImageFolder); !reason.empty()) throw Error(reason);
  Manifest manifest = parse_with_stamps(text, folder);
  if (manifest.id != folder.filename()) fail("its manifest is that of snapshot {}", manifest.id);
  return manifest;
}

Snapshot describe(Manifest manifest, const fs::path& folder) {
  std::vector<SavedRegion> regions = read_region_list(folder, manifest);
  return {.id = manifest.id,
          .path = folder,
          .bytes = image_bytes(manifest) + region_bytes(regions),
          .manifest = std::move(manifest),
          .saved_regions = std::move(regions),
          .origin = is_there(folder / kAutomaticFile) ? Origin::kAutomatic : Origin::kUser};
}

Snapshot read_as_it_is(const fs::path& folder) {
  Snapshot snapshot{.id = folder.filename(), .path = folder};
  try {
    snapshot = describe(read_manifest(folder), folder);
  } catch (const Error& error) {
    snapshot.damage = one_line(error.what());
    snapshot.newer_format = dynamic_cast<const NewerFormat*>(&error) != nullptr;
    snapshot.bytes = bytes_under(folder);
    struct stat status{};
    if (::stat(folder.c_str(), &status) == 0) snapshot.manifest.created = WallClock::from_time_t(status.st_mtime);
  }
  for (const fs::path& marker : {folder / kSetAsideFile, set_aside_here_file(folder)}) {
    if (!is_there(marker)) continue;
    const std::string reason = read_if_present(marker);
    snapshot.set_aside = reason.empty() ? "the reason could not be recorded" : one_line(reason);
  }
  return snapshot;
}

// CRIU may have written them as the worker's user.
void seal_files_in(const fs::path& folder) {
  for (const fs::directory_entry& file : fs::directory_iterator(folder)) {
    const UniqueFd fd = open_file(file, O_RDONLY);
    const bool is_ours = why_untrusted(file).empty() || ::fchown(fd.get(), ::geteuid(), ::getegid()) == 0;
    if (!is_ours || ::fchmod(fd.get(), 0600) != 0 || ::fsync(fd.get()) != 0) {
      fail_errno("cannot write {}", file.path().string());
    }
  }
  sync_folder(folder);
}

// False if the name is taken.
bool move_folder(const fs::path& folder, const fs::path& place) {
  if (::rename(folder.c_str(), place.c_str()) == 0) return true;
  if (errno != ENOTEMPTY && errno != EEXIST) fail_errno("cannot create {}", place.string());
  return false;
}

}  // namespace

std::string why_untrusted(const fs::path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) return formatted("{} cannot be read: {}", path.string(), errno_text(errno));
  if (status.st_uid != ::geteuid() && status.st_uid != 0) {
    return formatted("{} belongs to user {}", path.string(), status.st_uid);
  }
  if ((status.st_mode & (S_IWGRP | S_IWOTH)) != 0) return formatted("other users can write to {}", path.string());
  return {};
}

// It has its mode from the start, since another process may look at it at once.
void make_store(const fs::path& store) {
  if (is_there(store)) return;
  const fs::path folder = store.has_filename() ? store : store.parent_path();
  std::error_code error;
  fs::create_directories(folder.parent_path(), error);
  if (error) fail("cannot create the folder {}: {}", store.string(), error.message());
  if (::mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) fail_errno("cannot create the folder {}", store.string());
}

// What looks like damage may be a removal during the reading, even one that a new import has followed.
std::optional<Snapshot> read_snapshot(const fs::path& folder) {
  for (int tries = 1;; ++tries) {
    Snapshot snapshot = read_as_it_is(folder);
    if (snapshot.damage.empty()) return snapshot;
    if (was_removed(folder)) return std::nullopt;
    if (tries == kReadsOfTheDamaged) return snapshot;
  }
}

std::vector<SavedRegion> read_region_list(const fs::path& folder, const Manifest& manifest) {
  if (!is_there(folder / kRegionsFolder)) return {};
  return parse_region_list(read_document(folder / kRegionsFolder / kRegionListFile, "its list of regions"), manifest);
}

bool was_removed(const fs::path& folder) { return is_there(folder / kRemovedFile) || !is_there(folder); }

// A rename, unlike a new file, works on a full disk. Without a manifest there are no readers to wait for.
void remove_folder(const fs::path& folder) {
  if (::rename((folder / kManifestFile).c_str(), (folder / kRemovedFile).c_str()) != 0 && errno != ENOENT) {
    fail_errno("cannot remove {}", folder.string());
  }
  delete_unless_in_use(folder);
}

void finish_removal(const fs::path& folder) {
  if (was_removed(folder)) delete_folder(folder, LOCK_EX);
}

// The file's being there is what counts, and a full disk may have room for no more than that.
void mark_set_aside(const fs::path& folder, std::string_view reason) {
  if (was_removed(folder)) return;
  const UniqueFd marker = open_file(set_aside_here_file(folder), O_WRONLY | O_CREAT | O_TRUNC);
  if (::write(marker.get(), reason.data(), reason.size()) >= 0) ::fsync(marker.get());
  sync_folder(folder);
}

// An export leaves the marker out, so an import is the user's.
void record_origin(const fs::path& folder, Origin origin) {
  if (origin == Origin::kAutomatic) {
    open_file(folder / kAutomaticFile, O_WRONLY | O_CREAT);
  } else if (::unlink((folder / kAutomaticFile).c_str()) == 0) {
    sync_folder(folder);
  }
}

UniqueFd pin_folder(const fs::path& folder) { return lock_folder(folder, LOCK_SH, kPinFile); }

std::optional<UniqueFd> lock_out_pins(const fs::path& folder) {
  UniqueFd lock = lock_folder(folder, LOCK_EX | LOCK_NB, kPinFile);
  if (!lock && errno == EWOULDBLOCK) return std::nullopt;
  return lock;
}

void sweep_folders(const fs::path& store) {
  const UniqueFd no_new_drafts = lock_folder(store, LOCK_EX);
  if (!no_new_drafts) return;
  std::error_code unreadable;
  for (fs::directory_iterator entry(store, unreadable), end; entry != end; entry.increment(unreadable)) {
    const std::string name = entry->path().filename();
    if (name.starts_with(kDraftPrefix) || (is_snapshot_id(name) && was_removed(entry->path()))) {
      delete_unless_in_use(entry->path());
    }
  }
}

Draft::Draft(const SnapshotStore& store, uint64_t bytes) {
  make_store(store.folder());
  store.sweep();
  std::error_code unknown;
  if (const uint64_t free = fs::space(store.folder(), unknown).available; free < bytes) {
    fail("{} has {} free, and {} is needed", store.folder().string(), format_bytes(free), format_bytes(bytes));
  }
  const UniqueFd no_sweep = lock_folder(store.folder(), LOCK_SH);
  folder_ = new_draft_in(store.folder());
  if (no_sweep && ::mkdir(folder_.c_str(), 0700) == 0 && ::mkdir(image().c_str(), 0700) == 0) {
    lock_ = lock_folder(folder_, LOCK_SH);
  }
  if (!lock_) {
    const std::string reason = errno_text(errno);
    discard();
    fail("cannot write to {}: {}", store.folder().string(), reason);
  }
}

Snapshot Draft::publish(std::string_view manifest_text) {
  std::optional<Snapshot> published = try_publish(manifest_text);
  if (!published) fail("{} has a snapshot with that id already", folder_.parent_path().string());
  return std::move(*published);
}

std::optional<Snapshot> Draft::try_publish(std::string_view manifest_text) {
  seal_files_in(image());
  if (is_there(regions())) seal_files_in(regions());
  write_file_atomically(folder_ / kManifestFile, manifest_text);

  Snapshot snapshot = describe(parse_with_stamps(manifest_text, folder_), folder_);
  snapshot.path = folder_.parent_path() / snapshot.id;
  if (!move_folder(folder_, snapshot.path)) return std::nullopt;
  folder_.clear();
  lock_.reset();
  sync_folder(snapshot.path.parent_path());
  return snapshot;
}

void Draft::give_regions_to(const Snapshot& snapshot) const {
  if (!is_there(regions())) return;
  seal_files_in(regions());
  if (move_folder(regions(), snapshot.path / kRegionsFolder)) sync_folder(snapshot.path);
}

void Draft::discard() noexcept {
  lock_.reset();
  if (!folder_.empty()) delete_unless_in_use(std::exchange(folder_, {}));
}

// A read-only store may give no lock, and nothing is removed from it either.
Lease::Lease(const Snapshot& snapshot) : folder_(snapshot.path), lock_(lock_folder(folder_, LOCK_SH)) {
  if ((lock_ || errno != ENOENT) && is_there(folder_ / kManifestFile)) return;
  release();
  throw Removed(snapshot.id);
}

std::string Lease::manifest_text() const {
  try {
    return read_file(folder_ / kManifestFile);
  } catch (const Error&) {
    if (was_removed(folder_)) throw Removed(folder_.filename());
    throw;
  }
}

void Lease::release() noexcept {
  if (!lock_) return;
  lock_.reset();
  if (was_removed(folder_)) delete_unless_in_use(folder_);
}

}  // namespace stoker
