#include "supervisor/snapshot/saved_regions.h"

#include <fcntl.h>

#include "supervisor/snapshot/folders.h"

namespace stoker {

std::vector<RegionHandle> open_saved_regions(const Snapshot& snapshot, const OnProgress& progress) {
  const Lease lease(snapshot);
  const std::vector<SavedRegion> regions = saved_regions_now(snapshot);
  verify_parts(snapshot.path, region_parts(snapshot.path, regions), counting_towards(progress, region_bytes(regions)));
  std::vector<RegionHandle> handles;
  handles.reserve(regions.size());
  for (const SavedRegion& region : regions) {
    UniqueFd file = open_file(snapshot.path / region_file(handles.size()), O_RDONLY);
    handles.push_back({region.name, region.device, region.bytes, region.writable, std::move(file)});
  }
  return handles;
}

void save_region(const SnapshotStore& store, const Snapshot& snapshot, const RegionHandle& region) {
  const Lease lease(snapshot);
  const Draft draft(store, region.bytes);
  make_private_folder(draft.folder() / kRegionsFolder);
  const fs::path path = draft.folder() / region_file(0);
  const UniqueFd file = open_file(path, O_WRONLY | O_CREAT | O_EXCL);
  RunningChecksum checksum;
  std::string block;
  for (uint64_t offset = 0; offset < region.bytes; offset += block.size()) {
    block.resize(std::min(kBlockBytes, region.bytes - offset));
    read_exactly_at(region.fd.get(), std::as_writable_bytes(std::span(block)), offset, region.name);
    checksum.add(block);
    write_all(file.get(), block, path.native());
  }
  write_file_atomically(draft.folder() / region_checksums_file(), checksum.finish() + '\n');
  write_file_atomically(
      draft.folder() / region_list_file(),
      write_region_list(snapshot.manifest, {{region.name, region.device, region.bytes, region.writable}}));
  draft.give_regions_to(snapshot);
}

std::string region_file(size_t index) { return formatted("{}/{}.bin", kRegionsFolder, index); }
std::string region_list_file() { return formatted("{}/{}", kRegionsFolder, kRegionListFile); }
std::string region_checksums_file() { return formatted("{}/checksums", kRegionsFolder); }

std::vector<SavedRegion> saved_regions_now(const Snapshot& snapshot) {
  try {
    return read_region_list(snapshot.path, snapshot.manifest);
  } catch (const Error& error) {
    throw CorruptImage(error.what());
  }
}

std::vector<Part> region_parts(const fs::path& folder, const std::vector<SavedRegion>& regions) {
  if (regions.empty()) return {};
  const Part checksums{region_checksums_file(), regions.size() * kChecksumLineBytes};
  const std::string lines = read_file(check_size_and_owner(folder, checksums).path);
  std::vector<Part> parts;
  parts.reserve(regions.size());
  for (size_t i = 0; i < regions.size(); ++i) {
    parts.push_back({region_file(i), regions[i].bytes, lines.substr(i * kChecksumLineBytes, kChecksumLineBytes - 1)});
  }
  return parts;
}

}  // namespace stoker
