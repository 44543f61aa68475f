#pragma once

#include <vector>

#include "supervisor/memory/parked_regions.h"
#include "supervisor/memory/place.h"
#include "supervisor/memory/region_store.h"
#include "supervisor/memory/slabs.h"

namespace stoker {

// The devices that a version of a worker runs on, and its regions there. A migration makes a second placement.
struct Placement {
  explicit Placement(ParkStore& store) : parked(store, regions, devices) {}

  // The device that holds the regions.
  const Place& place() const { return devices.front(); }

  uint64_t evicted_bytes(size_t device) const { return device == 0 ? parked.evicted_bytes() : 0; }
  uint64_t resident_bytes(size_t device = 0) const {
    if (device > 0) return 0;
    uint64_t bytes = 0;
    for (const auto& [name, region] : regions.regions()) bytes += place().holds(region) ? region.bytes : 0;
    return bytes;
  }

  void clear() {
    regions.clear();
    parked.clear();
    free_slabs.clear();
  }

  Devices devices{Place()};  // never empty
  RegionStore regions;
  ParkedRegions parked;
  FreeSlabs free_slabs;
};

}  // namespace stoker
