#pragma once

#include <string>
#include <vector>

#include "config/config.h"
#include "supervisor/memory/device_budget.h"
#include "supervisor/snapshot/manifest.h"

// The arguments of these must outlive their tasks.

namespace stoker {

// The device that "cpu", "cpu:N", "cuda:N" or a UUID means. Throws a bad-input Error if this host has none such.
Task<Place> find_place(Driver& driver, const Config& config, std::string device);

// The same for a worker's `device`, which may be "auto".
Task<Place> choose_place(Driver& driver, const Config& config, const std::string& worker, std::string device,
                         bool prefer_gpu);

// The other GPUs or, for a CPU device, the others that have a budget: those of the same type first, then by free
// memory.
Task<std::vector<Place>> alternatives_to(Place place, Driver& driver, const Config& config, DeviceBudget& budget);

// What a snapshot that was taken there depends on.
Identity identity_of(const Place& place);

// What this host has for a snapshot that would run at `place`. A snapshot can run on any device of its own kind, so it
// keeps its own "device". Throws an Error if the driver could not move its processes there.
Identity identity_for(const SnapshotInfo& snapshot, const Place& place, const GpuInventory& host);

}  // namespace stoker
