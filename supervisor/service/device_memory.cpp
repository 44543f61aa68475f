#include "supervisor/service/device_memory.h"

#include "base/finally.h"
#include "base/json.h"
#include "base/text.h"
#include "supervisor/instance/devices.h"
#include "supervisor/memory/region_mover.h"
#include "supervisor/process/procfs.h"

namespace stoker {
namespace {

constexpr int kRestoreTries = 3;
// A start that takes longer than this has most likely taken its memory, and should keep no other worker waiting.
constexpr Duration kLongestReservation = std::chrono::seconds(10);

// The checkpointed replicas of a parked worker. When the RAM is needed they are killed, and the worker later wakes from
// its snapshot.
class RestingProcesses : public Parked {
 public:
  explicit RestingProcesses(const Instances& instances) {
    for (const auto& each : instances.in_place(Instance::Role::kResting))
      bytes_.emplace_back(each, anonymous_bytes(processes_of(*each).pids()));
  }

  uint64_t ram_bytes() const override {
    uint64_t total = 0;
    for (const auto& [instance, bytes] : bytes_) total += rests(instance.lock()) ? bytes : 0;
    return total;
  }

  Task<> leave_ram() override {
    for (const auto& [instance, bytes] : bytes_) {
      if (rests(instance.lock())) instance.lock()->kill();
    }
    co_return;
  }

 private:
  static bool rests(const std::shared_ptr<Instance>& instance) {
    return instance && instance->in_place() && instance->role == Instance::Role::kResting;
  }

  std::vector<std::pair<std::weak_ptr<Instance>, uint64_t>> bytes_;
};

Task<> keep_for_a_while(Reservation /*reservation*/) { co_await sleep_for(kLongestReservation); }

}  // namespace

uint64_t DeviceMemory::bytes(size_t device) const {
  uint64_t total = context_.placement->resident_bytes(device) + context_.placement->free_slabs.bytes(device);
  // An instance of unknown size still counts.
  const uint64_t each = std::max<uint64_t>(program_.footprint_on(device).replicas / context_.config.replicas, 1);
  for (const auto& instance : context_.instances.all()) {
    // One that is checkpointed only for a snapshot or a restore is about to take its memory back.
    if (!context_.gpu() || instance->state() == Instance::State::kGone || instance->state() == Instance::State::kParked)
      continue;
    const ProcessInstance& processes = processes_of(*instance);
    // A standby that waits for slabs has none, and a replica may have more than it had when it was measured.
    total += processes.baseline ? each - std::min(each - 1, context_.slab_bytes[device])
                                : std::max(each, processes.slab_bytes()[device] + processes.checkpoint_bytes[device]);
  }
  return total;
}

// A new version is taken to be as large as the old one, unless it is known to be larger.
uint64_t DeviceMemory::bytes_to_run_beside(const DeviceMemory& old, size_t device, size_t old_device) const {
  const Program::Footprint own = program_.footprint_on(device);
  const Placement& placement = *old.context_.placement;
  const uint64_t old_bytes = placement.resident_bytes(old_device) + placement.evicted_bytes(old_device) +
                             old.program_.footprint_on(old_device).replicas;
  uint64_t needed = std::max(own.regions + own.replicas, old_bytes);
  if (old.bytes(old_device) == 0) needed += old_bytes;  // a parked version may wake meanwhile
  return needed + (context_.gpu() ? needed / 8 : 0);
}

Task<bool> DeviceMemory::has_room_beside(Version& other) {
  const auto& old = static_cast<DeviceMemory&>(other.memory());
  if (&old == this) co_return co_await program_.has_room();
  const Devices devices = context_.devices();
  for (size_t device = 0; device < devices.size(); ++device) {
    const Place& place = devices[device];
    const std::optional<size_t> old_device = index_of(place, old.context_.devices());
    if (!old_device || (!place.gpu && !budget_of(context_.host.config, place))) continue;
    const uint64_t needed = bytes_to_run_beside(old, device, *old_device);
    const std::optional<uint64_t> free = co_await context_.host.budget.free_bytes(place);
    if (free && *free < needed) co_return false;
  }
  co_return true;
}

// A program's size is known only once it has run, so one that has never fitted is given all that can be had.
Task<bool> DeviceMemory::find_room(bool may_park) {
  end_reservation();
  const bool moved = co_await leave_lost_gpu();
  const Place place = context_.place();
  const uint64_t all = place.gpu ? place.gpu->total_bytes : budget_of(context_.host.config, place).value_or(0);
  const bool could_help = all > 0 && (place.gpu || context_.config.command) && context_.host.config.workers.size() > 1;
  if (moved || !may_park || !could_help || context_.instances.serving() > 0) co_return moved;
  ObservedState seen;
  launcher_.observe(seen);
  // What several programs have half loaded would otherwise keep all of them from starting.
  if (context_.config.command && !seen.has_reference) launcher_.reset();
  try {
    DeviceBytes needed;
    for (size_t device = 0; device < context_.devices().size(); ++device)
      needed.add(device, program_.footprint_on(device).replicas);
    if (needed.total() == 0) std::ranges::fill(needed.each, all);
    hold(co_await program_.make_room(needed));
  } catch (const NoRoom& error) {
    log_warning("{}: {}", context_.config.name, error.what());
  }
  co_return false;
}

// True if one of its GPUs has disappeared, and it is to start afresh on another.
Task<bool> DeviceMemory::leave_lost_gpu() {
  Host& host = context_.host;
  const Devices before = context_.devices();
  if (!context_.gpu() || host.driver.known_gpus().empty()) co_return false;
  std::vector<Gpu> gpus;
  try {
    gpus = co_await host.driver.gpus_now();
    host.budget.renumber(gpus);
  } catch (const Error&) {
    co_return false;  // there is none to go to
  }
  if (context_.config.command && !context_.config.command->devices.empty()) co_return false;
  std::optional<Devices> after = context_.devices();
  std::vector<std::string> lost;
  for (size_t device = 0; after && device < before.size(); ++device) {
    if (std::ranges::count(gpus, before[device].gpu_uuid(), &Gpu::uuid) > 0) continue;
    lost.push_back(before[device].gpu_uuid());
    after = co_await replace_device(*after, device, host.driver, host.config, host.budget);
  }
  if (lost.empty()) co_return false;
  if (keys_of(context_.devices()) != keys_of(before)) co_return true;  // another replica's attempt has seen to it
  if (!after) co_return false;
  host.events.record(context_.config.name, "gpu_lost", LogLevel::kWarning,
                     formatted("{} has disappeared; moving to {}", join(lost, ", "), names_of(*after)));
  launcher_.reset();
  context_.placement->devices = *after;
  context_.moved_to = keys_of(*after);
  co_return true;
}

void DeviceMemory::hold(Reservation reservation) {
  context_.reservation = Job(keep_for_a_while(std::move(reservation)));
}

void DeviceMemory::cancel() {
  restoring_ = {};
  end_reservation();
}

std::string DeviceMemory::why_no_parking() const {
  for (const auto& [name, region] : context_.placement->regions.regions()) {
    // A program numbers the GPUs in its own way, with the worker's first.
    if (context_.config.command && region.device != "cpu" && region.device != "cuda:0")
      return formatted("its region {} is on another GPU than its first", name);
  }
  return "";
}

bool DeviceMemory::parks_to_snapshot() const {
  return context_.config.command && !context_.gpu() && std::ranges::count(launcher_.order(), Route::kSnapshot) > 0 &&
         launcher_.why_impossible(Route::kSnapshot).empty() && !launcher_.snapshot_id().empty();
}

// A cache comes last, and gets the RAM that is left.
Task<> DeviceMemory::save(Part part) {
  if (const std::string why = why_no_parking(); !why.empty()) fail_input("{}", why);
  if (part != Part::kReadOnly) end_reservation();
  co_await restoring_.join();
  if (part == Part::kAllButCache) program_.empty_cache(false);
  const std::shared_ptr<Placement> placement = context_.placement;
  std::vector<std::string> names;
  for (const auto& [name, region] : placement->regions.regions()) {
    if (placement->place().holds(region) && (part != Part::kReadOnly || !region.writable))
      names.insert(program_.is_cache(name) ? names.end() : names.begin(), name);
  }
  for (const std::string& name : names) {
    std::optional<uint64_t> room;
    if (program_.is_cache(name)) {
      const uint64_t processes = launcher_.snapshot_id().empty() ? 0 : RestingProcesses(context_.instances).ram_bytes();
      room = co_await placement->parked.room_for_cache(name, processes);
    }
    if (!placement->regions.regions().contains(name)) continue;
    if (room) program_.shrink_cache(*room);
    co_await placement->parked.save(name, program_.used_parts(placement->regions.regions().at(name)),
                                    context_.config.driver_timeout, room);
  }
}

Task<uint64_t> DeviceMemory::evict() {
  co_await launcher_.saved_regions().until_copied();
  ParkedRegions& parked = context_.placement->parked;
  const uint64_t freed = context_.placement->resident_bytes();
  if (freed > 0) co_await parked.evict();
  co_await context_.instances.until_dead_are_gone();
  co_await context_.placement->free_slabs.free_all();
  resting_processes_.reset();
  if (parks_to_snapshot()) co_await parked.leave_ram();
  if (!launcher_.snapshot_id().empty()) co_await count_resting_processes();
  parked.set_caches_disposable(true);
  co_return freed;
}

Task<> DeviceMemory::count_resting_processes() {
  resting_processes_ = std::make_shared<RestingProcesses>(context_.instances);
  co_await context_.host.parking.admit(resting_processes_);
}

// The replicas may have grown since they were measured. After a park that failed, their slabs are still there.
DeviceBytes DeviceMemory::bytes_to_wake() const {
  const Placement& placement = *context_.placement;
  DeviceBytes needed;
  for (size_t device = 0; device < placement.devices.size(); ++device) {
    uint64_t replicas = 0;
    for (const auto& each : context_.instances.in_place(Instance::Role::kResting))
      replicas += processes_of(*each).slab_bytes()[device] + processes_of(*each).checkpoint_bytes[device];
    replicas = std::max(replicas, program_.footprint_on(device).replicas);
    needed.add(device,
               placement.evicted_bytes(device) + replicas - std::min(replicas, placement.free_slabs.bytes(device)));
  }
  return needed;
}

// The regions come back beside the process, which waits for them only when it is ready to attach them.
Task<bool> DeviceMemory::bring_back(std::function<bool(const std::string&)> keep_waiting) {
  cancel();  // what is left of a wake that a rollout has cut short
  Placement& placement = *context_.placement;
  placement.parked.set_caches_disposable(false);
  if (placement.parked.forget_discarded()) program_.empty_cache(false);
  const DeviceBudget::Request request{&placement, placement.devices, bytes_to_wake(), false, std::move(keep_waiting)};
  try {
    // After a park that failed, the room is still its own.
    if (placement.resident_bytes() == 0) hold(co_await context_.host.budget.make_room(request));
  } catch (const NoRoom&) {
    placement.parked.set_caches_disposable(true);
    co_return false;
  }
  restoring_ = Job(restore_regions());
  // The driver serves one process at a time, so restoring the process first would hold up the first region's copy.
  if (context_.gpu()) co_await allocated_.wait();
  co_return true;
}

Task<> DeviceMemory::restore_regions() {
  const std::function<void()> allocated = [this] { allocated_.notify_all(); };
  const Finally at_the_latest(allocated);
  std::string problem;
  for (int tries = 0; tries < kRestoreTries; ++tries) {
    try {
      co_await context_.placement->parked.restore(context_.config.driver_timeout, allocated);
      co_return;
    } catch (const Error& error) {
      problem = error.what();
    }
    co_await sleep_for(backoff(tries + 1, context_.config.restart_backoff));
  }
  context_.host.events.record(context_.config.name, "regions_dropped", LogLevel::kWarning,
                              formatted("cannot bring back its parked regions: {}; loading them again", problem));
  launcher_.reset();
}

Json DeviceMemory::last_load() const {
  const ParkedRegions::Load& load = context_.placement->parked.last_load();
  return {{"bytes", load.bytes}, {"ms", to_ms(load.time)}};
}

Task<std::vector<RegionHandle>> DeviceMemory::copy_regions() {
  std::vector<RegionHandle> regions;
  for (const RegionStore* store : {&context_.placement->regions, &context_.host.shared_regions}) {
    for (const auto& [name, region] : store->regions()) {
      const auto uses_it = [&region](const auto& instance) { return processes_of(*instance).uses_region(region.name); };
      if (std::ranges::any_of(context_.instances.all(), uses_it)) regions.push_back(duplicate(region));
    }
  }
  const Place host;
  RegionMover mover(context_.host.parking, context_.place(), host, context_.config.driver_timeout);
  for (RegionHandle& region : regions) {
    if (region.device == "cpu") continue;
    RegionHandle copy = co_await mover.clone(duplicate(region));
    region.fd = std::move(copy.fd);
  }
  co_return regions;
}

}  // namespace stoker
