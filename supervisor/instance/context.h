#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <string>

#include "config/config.h"
#include "supervisor/driver/driver.h"
#include "supervisor/instance/gate.h"
#include "supervisor/instance/instances.h"
#include "supervisor/memory/device_budget.h"
#include "supervisor/records/event_log.h"
#include "supervisor/records/state_folder.h"
#include "supervisor/snapshot/store.h"

namespace stoker {

// What all of a supervisor's workers share. It outlives them.
struct Host {
  Host(Config initial, const StateFolder& folder)
      : config(std::move(initial)),
        state(folder),
        snapshots(folder.snapshots()),
        events(folder.events()),
        parking(config, folder.parked()),
        budget(config, driver, parking) {}

  // Where a region of that name is kept for a worker with that placement.
  RegionStore& store_for(const std::string& region, Placement& placement) {
    return region.starts_with("shared/") ? shared_regions : placement.regions;
  }

  Config config;
  StateFolder state;
  SnapshotStore snapshots;
  EventLog events;
  Driver driver;
  ParkStore parking;
  DeviceBudget budget;
  RegionStore shared_regions;
};

// What the parts of one version of a worker share. It outlives the version's instances.
struct WorkerContext {
  const Devices& devices() const { return placement->devices; }
  const Place& place() const { return placement->place(); }
  const std::optional<Gpu>& gpu() const { return place().gpu; }
  std::string device() const { return names_of(devices()); }
  // As the `device` key spells it.
  const std::string& wanted_device() const { return moved_to.empty() ? config.device : moved_to.front(); }

  bool has_gpu_ranks() const { return config.command && gpu() && has_ranks(*config.command); }
  bool uses_slabs() const {
    return config.command && config.command->slabs && !unfit_for_slabs && gpu() &&
           why_no_checkpoint_of_ranks(*config.command).empty();
  }

  Host& host;
  const WorkerConfig& config;
  std::vector<std::string>& moved_to;
  const WallClock::time_point& snapshots_from;
  Instances& instances;
  Gate& gate;
  std::shared_ptr<LogFile> log;
  std::shared_ptr<Placement> placement;  // on the CPU until a device has been chosen
  std::string files_digest;              // the same for two versions that read the same files
  Duration usual_readiness{};            // how long a restored copy takes to get ready; at first, a cold start's time
  DeviceBytes slab_bytes;                // of the GPU memory of an instance, once known
  bool unfit_for_slabs = false;          // the program has made a call that they cannot serve
  std::map<int, std::weak_ptr<Baseline>> inherited_baselines;  // by descriptor
  Job reservation;  // held while a replica takes the memory that was made free for it
};

// For an exec: notes that a descriptor must outlive it, and gives the number to record; takes that descriptor back.
using KeepFd = std::function<int(int fd)>;
using TakeFd = std::function<UniqueFd(int number)>;

}  // namespace stoker
