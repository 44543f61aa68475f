#include "supervisor/snapshot/saved_regions.h"

#include <fcntl.h>
#include <unistd.h>

#include "supervisor/snapshot/folders.h"

namespace stoker {
namespace {

// Gives the checksum.
std::string write_image(const RegionImage& image, const fs::path& path) {
  SparseFile file(path);
  std::string block;
  auto span = image.spans.begin();
  for (uint64_t offset = 0; offset < image.region.bytes; offset += block.size()) {
    block.assign(std::min(kBlockBytes, image.region.bytes - offset), '\0');
    for (const uint64_t end = offset + block.size(); span != image.spans.end() && span->from < end; ++span) {
      const uint64_t first = std::max(span->from, offset);
      const auto part = std::span(block).subspan(first - offset, std::min(span->from + span->bytes, end) - first);
      read_exactly_at(image.region.fd.get(), std::as_writable_bytes(part), span->to + first - span->from,
                      image.region.name);
      if (span->from + span->bytes > end) break;  // it goes on in the next block
    }
    file.add(block);
  }
  return file.finish();
}

}  // namespace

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

void save_regions(const SnapshotStore& store, const Snapshot& snapshot, std::span<const RegionImage> images) {
  uint64_t bytes = 0;
  for (const RegionImage& image : images) {
    for (const Span& span : image.spans) bytes += span.bytes;
  }
  const Lease lease(snapshot);
  const Draft draft(store, bytes);
  make_private_folder(draft.folder() / kRegionsFolder);
  std::vector<SavedRegion> list;
  std::string checksums;
  for (const RegionImage& image : images) {
    checksums += write_image(image, draft.folder() / region_file(list.size())) + '\n';
    list.push_back({image.region.name, image.region.device, image.region.bytes, image.region.writable});
  }
  write_file_atomically(draft.folder() / region_checksums_file(), checksums);
  write_file_atomically(draft.folder() / region_list_file(), write_region_list(snapshot.manifest, list));
  draft.give_regions_to(snapshot);
}

void save_region(const SnapshotStore& store, const Snapshot& snapshot, const RegionHandle& region) {
  const RegionImage image{{region.name, region.device, region.bytes, region.writable, duplicate(region.fd.get())},
                          {{.bytes = region.bytes}}};
  save_regions(store, snapshot, {&image, 1});
}

SparseFile::SparseFile(fs::path path) : path_(std::move(path)), file_(open_file(path_, O_WRONLY | O_CREAT | O_EXCL)) {}

void SparseFile::add(std::string_view block) {
  checksum_.add(block);
  if (!is_zero(block)) return write_all(file_.get(), block, path_.native());
  ::lseek(file_.get(), static_cast<off_t>(block.size()), SEEK_CUR);
}

std::string SparseFile::finish() {
  if (::ftruncate(file_.get(), ::lseek(file_.get(), 0, SEEK_CUR)) != 0) fail_errno("cannot write {}", path_.string());
  return checksum_.finish();
}

bool is_zero(std::string_view bytes) { return bytes.empty() || (bytes[0] == 0 && bytes.starts_with(bytes.substr(1))); }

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
