#include "cli/snapshot/archive.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include "base/text.h"
#include "cli/snapshot/tar.h"
#include "supervisor/snapshot/folders.h"
#include "supervisor/snapshot/saved_regions.h"

namespace stoker {
namespace {

// Files are named as in the snapshot's folder, and an archive has them under its id.
std::string entry_name(const Manifest& manifest, std::string_view file) {
  return formatted("{}/{}", manifest.id, file);
}

std::string part_file(const Part& part) { return formatted("{}/{}", kImageFolder, part.name); }

class Packer {
 public:
  Packer(const Manifest& manifest, int fd, const OnProgress& progress, uint64_t all_bytes)
      : manifest_(manifest), archive_(fd), progress_(progress), all_bytes_(all_bytes) {}

  void add_text(std::string_view file, std::string_view text) {
    archive_.begin_file(entry_name(manifest_, file), text.size());
    archive_.write(text);
  }

  // Returns the checksum of what was written.
  std::string add_copy(const std::string& file, int source, uint64_t bytes) {
    archive_.begin_file(entry_name(manifest_, file), bytes);
    RunningChecksum checksum;
    for (uint64_t offset = 0; offset < bytes; offset += block_.size()) {
      block_.resize(std::min(kBlockBytes, bytes - offset));
      read_exactly_at(source, std::as_writable_bytes(std::span(block_)), offset, file);
      checksum.add(block_);
      archive_.write(block_);
      progress_(done_bytes_ += block_.size(), all_bytes_);
    }
    return checksum.finish();
  }

  void finish() { archive_.finish(); }

 private:
  const Manifest& manifest_;
  TarWriter archive_;
  const OnProgress& progress_;
  uint64_t all_bytes_;
  uint64_t done_bytes_ = 0;
  std::string block_;
};

std::string read_text(TarReader& archive, const TarEntry& entry, std::string_view what) {
  if (entry.bytes > kMaxManifestBytes) fail("{} is too large", what);
  std::string text;
  archive.read(entry, [&text](std::string_view piece) { text += piece; });
  return text;
}

// Returns the checksum.
std::string unpack_file(TarReader& archive, const TarEntry& entry, const fs::path& path,
                        const std::function<void(uint64_t bytes)>& count) {
  SparseFile file(path);
  archive.read(entry, [&](std::string_view block) {
    file.add(block);
    count(block.size());
  });
  return file.finish();
}

// What an archive says of itself in its first entries.
struct Contents {
  explicit Contents(TarReader& archive) : next(archive.next()) {
    if (!next || fs::path(next->name).filename() != kManifestFile) fail("it does not begin with a snapshot's manifest");
    manifest_text = read_text(archive, *next, "its manifest");
    manifest = parse_manifest(manifest_text);
    next = archive.next();
    if (!next || next->name != entry_name(manifest, region_list_file())) return;
    region_list_text = read_text(archive, *next, "its list of regions");
    regions = parse_region_list(region_list_text, manifest);
    next = archive.next();
  }

  uint64_t bytes() const { return image_bytes(manifest) + region_bytes(regions); }

  // The rest, by their entries' names.
  std::map<std::string, SizedFile> files() const {
    std::map<std::string, SizedFile> all;
    const auto add = [&](const std::string& file, uint64_t size) { all[entry_name(manifest, file)] = {file, size}; };
    for (const Part& part : manifest.parts) add(part_file(part), part.bytes);
    for (size_t i = 0; i < regions.size(); ++i) add(region_file(i), regions[i].bytes);
    if (!regions.empty()) add(region_checksums_file(), regions.size() * kChecksumLineBytes);
    return all;
  }

  std::optional<TarEntry> next;  // the first of the rest
  std::string manifest_text;
  Manifest manifest;
  std::string region_list_text;
  std::vector<SavedRegion> regions;
};

// A file's name on disk comes from the manifest, which has been checked, and never from the archive.
void unpack(TarReader& archive, const Contents& contents, const fs::path& folder, const OnProgress& progress) {
  if (!contents.regions.empty()) {
    make_private_folder(folder / kRegionsFolder);
    write_file_atomically(folder / region_list_file(), contents.region_list_text);
  }
  std::map<std::string, SizedFile> awaited = contents.files();
  std::map<std::string, std::string> checksums;
  const uint64_t all_bytes = contents.bytes();
  uint64_t done_bytes = 0;
  const auto count = [&](uint64_t bytes) { progress(std::min(done_bytes += bytes, all_bytes), all_bytes); };
  for (std::optional<TarEntry> entry = contents.next; entry; entry = archive.next()) {
    const auto arrived = awaited.extract(entry->name);
    if (!arrived) fail("it holds {}, which its manifest does not account for", one_line(entry->name));
    const SizedFile& file = arrived.mapped();
    if (entry->bytes != file.bytes) {
      fail("{} has {} bytes, but its manifest says {}", file.path.string(), entry->bytes, file.bytes);
    }
    checksums[file.path] = unpack_file(archive, *entry, folder / file.path, count);
  }
  if (!awaited.empty()) fail("{} is missing", awaited.begin()->second.path.string());
  for (const Part& part : contents.manifest.parts) check_checksum(part, checksums[part_file(part)]);
  for (const Part& part : region_parts(folder, contents.regions)) check_checksum(part, checksums[part.name]);
}

// Nothing if it has been removed.
std::optional<Snapshot> join_existing(const fs::path& folder, const Manifest& wanted, const Draft& draft,
                                      const OnProgress& progress) {
  const std::optional<Snapshot> existing = read_snapshot(folder);
  if (!existing) return std::nullopt;
  std::optional<Lease> lease;
  try {
    if (!existing->damage.empty()) throw Error(existing->damage);
    if (write_manifest(existing->manifest) != write_manifest(wanted)) fail("it differs");
    lease.emplace(*existing);
    verify_snapshot(*existing, progress);
  } catch (const Removed&) {
    return std::nullopt;
  } catch (const Error& error) {
    fail("the store has a snapshot {} already, and {}; remove that first", wanted.id, error.what());
  }
  draft.give_regions_to(*existing);
  record_origin(folder, Origin::kUser);
  return read_snapshot(folder).value_or(*existing);
}

}  // namespace

void export_snapshot(const Snapshot& snapshot, const std::vector<RegionHandle>& regions, int fd,
                     const OnProgress& progress) {
  const Manifest& manifest = snapshot.manifest;
  if (!snapshot.damage.empty()) throw CorruptImage(snapshot.damage);
  const Lease lease(snapshot);
  std::vector<SavedRegion> included;
  std::vector<int> sources;
  for (const RegionHandle& region : regions) {
    if (!has_region(manifest, region.name)) continue;
    included.push_back({region.name, region.device, region.bytes, region.writable});
    sources.push_back(region.fd.get());
  }

  Packer packer(manifest, fd, progress, image_bytes(manifest) + region_bytes(included));
  packer.add_text(kManifestFile, lease.manifest_text());
  if (!included.empty()) {
    const std::string list = write_region_list(manifest, included);
    parse_region_list(list, manifest);  // or the other host would be the one to find out
    packer.add_text(region_list_file(), list);
  }
  for (const Part& part : manifest.parts) {
    const UniqueFd file = open_file(check_size_and_owner(snapshot.path / kImageFolder, part).path, O_RDONLY);
    check_checksum(part, packer.add_copy(part_file(part), file.get(), part.bytes));
  }
  std::string checksums;
  for (size_t i = 0; i < included.size(); ++i) {
    checksums += packer.add_copy(region_file(i), sources[i], included[i].bytes) + '\n';
  }
  if (!included.empty()) packer.add_text(region_checksums_file(), checksums);
  packer.finish();
}

Snapshot import_snapshot(const SnapshotStore& store, int fd, const OnProgress& progress) {
  TarReader archive(fd);
  const Contents contents(archive);
  Draft draft(store, contents.bytes());
  unpack(archive, contents, draft.folder(), progress);

  // Others may be importing and removing the same snapshot.
  constexpr int kMaxTries = 100;
  const fs::path place = store.folder() / contents.manifest.id;
  for (int tries = 0; tries < kMaxTries; ++tries) {
    std::optional<Snapshot> imported = draft.try_publish(contents.manifest_text);
    if (!imported) imported = join_existing(place, contents.manifest, draft, progress);
    if (imported) return std::move(*imported);
    finish_removal(place);
  }
  fail("{} is left of a removed snapshot, and cannot be deleted", place.string());
}

}  // namespace stoker
