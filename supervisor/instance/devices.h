#pragma once

#include <functional>
#include <string>
#include <vector>

#include "config/config.h"
#include "supervisor/memory/device_budget.h"
#include "supervisor/policy/remap.h"
#include "supervisor/snapshot/manifest.h"

// The arguments of these must outlive their tasks.

namespace stoker {

// The device that "cpu", "cpu:N", "cuda:N" or a UUID means. Throws a bad-input Error if this host has none such.
Task<Place> find_place(Driver& driver, const Config& config, std::string device);

// The same for several names, which must mean different devices.
Task<Devices> find_devices(Driver& driver, const Config& config, std::vector<std::string> names);

// The devices that a worker's keys name or, for "auto", the GPUs with the most free memory. `claims_on` gives a
// GpuOffer's claims. Throws a bad-input Error if this host lacks them.
Task<Devices> choose_devices(Driver& driver, const Config& config, const WorkerConfig& worker, bool prefer_gpu,
                             std::function<size_t(const Place&)> claims_on);

// `devices` with the best stand-in for one of them, or nothing if there is none. It is another GPU or, for a CPU
// device, another that has a budget: one of the same type if possible, and then the one with the most free memory.
Task<std::optional<Devices>> replace_device(Devices devices, size_t index, Driver& driver, const Config& config,
                                            DeviceBudget& budget);

// What a snapshot that was taken there depends on.
Identity identity_of(const Devices& devices);

GpuView view_of(const SnapshotInfo& snapshot);

// What this host has for a snapshot that would run on `devices`. A snapshot can run on any devices of its own kind, so
// it keeps its own "device". Throws an Error if the driver could not move its processes there.
Identity identity_for(const SnapshotInfo& snapshot, const Devices& devices, const GpuInventory& host);

// The pairs of plan_remap().
std::vector<GpuPair> remap_to(const Devices& devices, const GpuView& view, const GpuInventory& host);

}  // namespace stoker
