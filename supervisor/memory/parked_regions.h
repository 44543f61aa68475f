#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "supervisor/memory/park_store.h"
#include "supervisor/memory/place.h"
#include "supervisor/memory/region_store.h"

namespace stoker {

// A part of a region.
struct Extent {
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

// The host's copies of one placement's regions. They are kept after a wake: a read-only region then need not be copied
// again, and a writable one finds its room pinned.
class ParkedRegions {
 public:
  struct Entry {
    RegionHandle region;  // without a descriptor
    std::shared_ptr<HostCopy> copy;
    std::vector<Span> spans;  // from the region to the copy
    bool evicted = false;
    bool is_cache = false;  // its copy is only ever in RAM, and may be discarded while the worker is parked

    uint64_t saved_bytes() const { return spans.empty() ? 0 : spans.back().to + spans.back().bytes; }
  };

  struct Load {
    uint64_t bytes = 0;
    Duration time{};
  };

  ParkedRegions(ParkStore& store, RegionStore& regions, const std::vector<Place>& devices)
      : store_(store), regions_(regions), devices_(devices) {}

  // Copies those parts of a resident region, which nothing may be writing. It does nothing if the region has gone.
  // A cache comes with what room_for_cache() has just given.
  Task<> save(std::string name, std::vector<Extent> extents, Duration timeout, std::optional<uint64_t> cache_room = {});
  // How much of a cache can be kept in RAM. `reserved` is about to be admitted to the store too.
  Task<uint64_t> room_for_cache(std::string name, uint64_t reserved);
  // Whether other workers' parks may take the RAM of the caches that are evicted.
  void set_caches_disposable(bool disposable);
  // True if a cache has been discarded. It then comes back empty.
  bool forget_discarded();
  // Moves the copies to disk, as far as there is room there.
  Task<> leave_ram();
  // Drops the resident regions, all of which have been saved.
  Task<> evict();
  // Brings back those that were evicted. It calls `on_allocated`, perhaps several times, from when the first has only
  // bytes left to move or it has failed. After an Error it can be called again.
  Task<> restore(Duration timeout, std::function<void()> on_allocated);
  // Has them pinned for the place's GPU, if that is not the one that they were saved from.
  void pin();
  // Takes one from before an exec. It is pinned by the next pin().
  void inherit(Entry entry);
  void clear() { entries_.clear(); }

  uint64_t evicted_bytes() const;  // of the device's memory that restore() needs
  const std::map<std::string, Entry>& entries() const { return entries_; }
  const Load& last_load() const { return last_load_; }

 private:
  std::string gpu_uuid() const { return devices_.front().gpu_uuid(); }
  std::vector<std::string> largest_copy_first() const;

  ParkStore& store_;
  RegionStore& regions_;
  const std::vector<Place>& devices_;
  std::map<std::string, Entry> entries_;
  Load last_load_;
};

// The parts of a file or memfd that are no holes. Reading a hole through a mapping would fill it. It blocks.
std::vector<Extent> data_extents(int fd, uint64_t bytes);
// The extents laid end to end, neighbours joined.
std::vector<Span> pack(const std::vector<Extent>& extents);
std::vector<Span> reversed(std::vector<Span> spans);

}  // namespace stoker
