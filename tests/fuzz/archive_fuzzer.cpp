#include <unistd.h>

#include <cstdint>
#include <cstdlib>

#include "cli/snapshot/archive.h"
#include "supervisor/snapshot/checksum.h"
#include "supervisor/snapshot/saved_regions.h"

// An import gives a whole snapshot, or leaves nothing but the store's lock.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace stoker;
  const SnapshotStore store(fs::temp_directory_path() / formatted("stoker-archive-fuzzer-{}", ::getpid()));
  const UniqueFd archive = make_memfd("archive", 0);
  write_all(archive.get(), {reinterpret_cast<const char*>(data), size}, "the input");
  ::lseek(archive.get(), 0, SEEK_SET);
  try {
    import_snapshot(store, archive.get(), [](uint64_t /*done_bytes*/, uint64_t /*all_bytes*/) {});
  } catch (const Error&) {
    if (fs::remove_all(store.folder()) > 2) std::abort();
    return 0;
  }
  const Snapshot snapshot = store.list().at(0);
  verify_snapshot(snapshot);
  for (const RegionHandle& region : open_saved_regions(snapshot)) {
    if (size_of(region.fd.get()) != region.bytes) std::abort();
  }
  fs::remove_all(store.folder());
  return 0;
}
