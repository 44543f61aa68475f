#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "ipc/worker_protocol.h"
#include "supervisor/driver/copier_protocol.h"
#include "supervisor/snapshot/checksum.h"
#include "supervisor/snapshot/store.h"

// The regions that a snapshot has with it: its baseline, or those of the worker library. All but has_saved_regions()
// blocks.

namespace stoker {

inline bool has_saved_regions(const Snapshot& snapshot) { return !snapshot.saved_regions.empty(); }

// Verifies them, and throws CorruptImage if one is wrong. Each descriptor is that of a plain file, open for reading,
// which stays readable if the snapshot is removed.
std::vector<RegionHandle> open_saved_regions(const Snapshot& snapshot, const OnProgress& progress = {});

// A region's bytes in the host's memory.
struct RegionImage {
  RegionHandle region;      // its descriptor is that of the host's memory, whatever its device
  std::vector<Span> spans;  // from the region to that memory, in order; all else is zero
};

// Adds regions to a snapshot that has no saved regions. Until all are whole, nothing sees them.
void save_regions(const SnapshotStore& store, const Snapshot& snapshot, std::span<const RegionImage> images);
// The same for one that is all there.
void save_region(const SnapshotStore& store, const Snapshot& snapshot, const RegionHandle& region);

// The rest is for those who write and check their files, whose names are relative to the snapshot's folder.

bool is_zero(std::string_view bytes);

// A new file in which blocks of zeros, as a KV region or a ring buffer has them, take no room.
class SparseFile {
 public:
  explicit SparseFile(fs::path path);

  // Each but the last must have kBlockBytes.
  void add(std::string_view block);
  // Gives the checksum.
  std::string finish();

 private:
  fs::path path_;
  UniqueFd file_;
  RunningChecksum checksum_;
};

std::string region_file(size_t index);
std::string region_list_file();
// A line for each region. It is apart from their list, as a checksum is known only once a live region has been written.
std::string region_checksums_file();
inline constexpr uint64_t kChecksumLineBytes = 33;

// Of a leased snapshot, which may have gained them since it was read. Throws CorruptImage.
std::vector<SavedRegion> saved_regions_now(const Snapshot& snapshot);

// Their files, with the checksums that `folder` records. Throws CorruptImage.
std::vector<Part> region_parts(const fs::path& folder, const std::vector<SavedRegion>& regions);

}  // namespace stoker
