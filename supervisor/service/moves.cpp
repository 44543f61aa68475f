// How the regions and instances of a version get to another device.

#include "base/json.h"
#include "supervisor/instance/devices.h"
#include "supervisor/memory/region_mover.h"
#include "supervisor/service/device_memory.h"

namespace stoker {
namespace {

std::string why_no_remap(const WorkerContext& context, const Devices& targets) {
  return targets.front().gpu && keys_of(targets) != keys_of(context.devices())
             ? context.host.driver.inventory().why_no_remap
             : "";
}

// The built-in engine moves live: new instances start on the target, and its source is only read until the commit. A
// command's checkpointed replicas are restored on the target, so the version's placement changes before the commit.
class DeviceMove : public Move {
 public:
  DeviceMove(WorkerContext& context, Program& program, Launcher& launcher, const Devices& targets)
      : context_(context),
        program_(program),
        launcher_(launcher),
        source_(context.placement),
        target_(context.host.budget.make_placement(targets)),
        moved_before_(context.moved_to) {}
  DeviceMove(DeviceMove&&) = delete;

  ~DeviceMove() override {
    if (committed_ || context_.placement != target_) return;
    if (target_->regions.generation() > 0) source_->clear();  // the canary has found the regions suspect
    context_.placement = source_;
    context_.moved_to = moved_before_;
  }

  Task<bool> can_wake_there() override {
    if (!source_->place().same_type(target_->place()) || !why_no_remap(context_, target_->devices).empty())
      co_return false;
    for (size_t device = 0; device < target_->devices.size(); ++device) {
      const Place& place = target_->devices[device];
      const std::optional<uint64_t> room = co_await context_.host.budget.obtainable_bytes(place, *source_);
      const uint64_t needed = source_->evicted_bytes(device) + program_.footprint(place, device).replicas;
      if (room && *room < needed) {
        throw NoRoom(formatted("it needs {}, and at most {} is free {} once others are parked", format_bytes(needed),
                               format_bytes(*room), where(place)));
      }
    }
    co_return true;
  }

  Task<> copy_while_serving(Phases& phases) override {
    reservation_ = co_await context_.host.budget.reserve(target_->devices);
    for (size_t device = 0; device < target_->devices.size(); ++device) {
      const Place& place = target_->devices[device];
      const std::optional<uint64_t> free = co_await context_.host.budget.free_bytes(place);
      const Program::Footprint needed = program_.footprint(place, device);
      if (free && *free + freed_by_leaving(place) < needed.regions + needed.replicas) {
        throw NoRoom(formatted("it needs {}, and {} is free {}", format_bytes(needed.regions + needed.replicas),
                               format_bytes(*free), where(place)));
      }
    }
    generation_ = source_->regions.generation();
    if (source_->place().same_type(target_->place())) canary_ = launcher_.canary();
    live_ = program_.begin_live_move(target_);
    if (live_) co_return co_await live_->make_regions(phases);
    mover_.emplace(context_.host.parking, source_->place(), target_->place(), context_.config.driver_timeout);
    co_await clone_regions(false);
    phases.end("copy_while_serving");
  }

  bool live() const override { return live_ != nullptr; }

  Task<> copy_the_rest(Phases& phases) override {
    if (live_) co_return co_await live_->catch_up(phases);
    if (source_->regions.generation() != generation_) fail("its regions were loaded anew meanwhile");
    co_await clone_regions(true);
    if (std::ranges::any_of(target_->devices, [this](const Place& place) { return freed_by_leaving(place) > 0; })) {
      co_await context_.instances.until_dead_are_gone();
      co_await source_->free_slabs.free_all();
    }
    phases.end("copy");
    switch_to_target();
  }

  Task<Claim> start_replica(Attempt& attempt) override {
    if (live_) return launcher_.start_elsewhere(live_->make_instance(), canary_, attempt.phases);
    if (context_.instances.in_place(Instance::Role::kResting).empty())
      return launcher_.bring_up(Instance::Role::kActive, attempt);
    attempt.route = Route::kParked;
    return launcher_.rouse(attempt);
  }

  Json commit() override {
    Json ends{{"from", names_of(source_->devices)}, {"to", names_of(target_->devices)}};
    if (!reservation_) {  // it is parked, and nothing has been copied
      source_->devices = target_->devices;
      context_.moved_to = keys_of(target_->devices);
      source_->parked.pin();
      return ends;
    }
    if (live_) {
      live_->commit();
      switch_to_target();
      launcher_.follow_move(source_->place(), canary_);
    }
    committed_ = true;
    source_->clear();
    return ends;
  }

 private:
  std::string where(const Place& place) const { return target_->devices.size() > 1 ? "on " + place.name() : "there"; }

  void switch_to_target() {
    context_.placement = target_;
    context_.moved_to = keys_of(target_->devices);
  }

  // The replicas of a worker with several GPUs leave those that it keeps before they come back.
  uint64_t freed_by_leaving(const Place& place) const {
    const std::optional<size_t> device = index_of(place, source_->devices);
    return device && source_->devices.size() > 1 ? program_.footprint(place, *device).replicas : 0;
  }

  Task<> clone_regions(bool writable) {
    std::vector<RegionHandle> regions;
    for (const auto& [name, region] : source_->regions.regions()) {
      if (region.writable == writable) regions.push_back(duplicate(region));
    }
    for (RegionHandle& region : regions) {
      if (source_->place().holds(region)) {
        RegionHandle copy = co_await mover_->clone(duplicate(region));
        region.fd = std::move(copy.fd);
      }
      target_->regions.put(std::move(region));
    }
  }

  WorkerContext& context_;
  Program& program_;
  Launcher& launcher_;
  std::shared_ptr<Placement> source_;
  std::shared_ptr<Placement> target_;
  std::vector<std::string> moved_before_;
  Reservation reservation_;
  uint64_t generation_ = 0;
  std::optional<std::string> canary_;  // the answer on the target, once it is known
  std::unique_ptr<LiveMove> live_;
  std::optional<RegionMover> mover_;
  bool committed_ = false;
};

}  // namespace

Task<Devices> DeviceMemory::find_targets(std::vector<std::string> names, bool force) {
  const Devices targets = co_await find_devices(context_.host.driver, context_.host.config, std::move(names));
  if (const size_t count = context_.devices().size(); targets.size() != count)
    fail_input("it uses {} {}, so name as many", count, count == 1 ? "device" : "GPUs");
  if (keys_of(targets) == keys_of(context_.devices()) && !force)
    fail_input("it is there already; --force copies it into new regions there");
  if (const std::string why = program_.why_no_move(targets); !why.empty()) fail_input("{}", why);
  co_return targets;
}

Task<std::unique_ptr<Move>> DeviceMemory::plan_move(std::vector<std::string> devices, bool force) {
  const Devices targets = co_await find_targets(std::move(devices), force);
  const std::string old_driver = context_.config.command ? why_no_remap(context_, targets) : "";
  for (const std::string& why : {old_driver, why_no_parking()}) {
    if (!why.empty()) fail_input("{}", why);
  }
  co_return std::make_unique<DeviceMove>(context_, program_, launcher_, targets);
}

}  // namespace stoker
