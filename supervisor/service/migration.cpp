// How a Worker moves to another device.

#include "base/json.h"
#include "supervisor/instance/placement.h"
#include "supervisor/memory/region_mover.h"
#include "supervisor/service/worker.h"

namespace stoker {
namespace {

using Role = Instance::Role;

}  // namespace

Task<> Worker::migrate(Place target, bool force) {
  if (!running()) fail("{}; start it first", refusal());
  co_await perform(move(std::move(target), force));
}

bool Worker::uses(const Place& place) const {
  const bool listed =
      place.gpu && config().command && std::ranges::count(config().command->devices, place.gpu->index) > 0;
  return running() && (listed || site().place.key() == place.key());
}

Task<> Worker::leave_device() {
  Host& host = context_.host;
  const std::vector<Place> others = co_await alternatives_to(site().place, host.driver, host.config, host.rooms);
  if (others.empty()) fail("cannot move {}: there is no other device like {}", config().name, context_.device());
  co_await migrate(others.front(), false);
}

Task<> Worker::move(Place target, bool force) {
  co_await until_settled();
  const Place source = site().place;
  if (source.key() == target.key() && !force) {
    fail_input("{} is on {} already; --force copies it into new regions there", config().name, target.name());
  }
  Attempt attempt(Attempt::Cause::kMigrate);
  try {
    if (const std::string why = runtime_->why_no_move(target); !why.empty()) fail_input("{}", why);
    if (state_ == WorkerState::kParked && source.same_type(target)) {
      co_await require_room_to_wake(target);
      co_await until_settled();
    }
    if (state_ == WorkerState::kParked && source.same_type(target)) {
      context_.site->place = target;
      context_.moved_to = target.key();
      context_.site->parked.pin();
    } else {
      co_await until_serving(1);
      const bool changed = co_await launcher_.files_changed();
      if (changed) fail_input("its files have changed; run `stoker restart {}` first", config().name);
      const Rooms::Turn turn = co_await claim_room(target);
      const std::shared_ptr<Site> site = context_.host.rooms.make_site(target);
      if (const std::unique_ptr<LiveMove> live = runtime_->begin_live_move(site)) {
        co_await move_live(*live, site, attempt);
      } else {
        co_await move_at_rest(site, attempt);
      }
      co_await crew_.until_dead_are_gone();
    }
  } catch (const Error& error) {
    const std::string message = formatted("cannot move {} to {}: {}", config().name, target.name(), error.what());
    context_.host.events.record(config().name, "migration_failed", LogLevel::kWarning, message);
    throw Error(message, error.kind());
  }
  ++moves_["migrations"];
  Json details = to_json(attempt.phases);
  details["from"] = source.name();
  details["to"] = target.name();
  context_.host.events.record(config().name, "migrated", LogLevel::kInfo,
                              formatted("moved from {} to {}", source.name(), target.name()), details);
}

Task<> Worker::require_room_to_wake(Place target) {
  const std::optional<uint64_t> room = co_await context_.host.rooms.obtainable_bytes(target, site());
  const uint64_t needed = site().parked.evicted_bytes() + runtime_->replicas_bytes(target);
  if (room && *room < needed) {
    throw NoRoom(formatted("it needs {}, and at most {} is free there once others are parked", format_bytes(needed),
                           format_bytes(*room)));
  }
}

Task<Rooms::Turn> Worker::claim_room(Place target) {
  Rooms::Turn turn = co_await context_.host.rooms.take_turn(target);
  const std::optional<uint64_t> free = co_await context_.host.rooms.free_bytes(target);
  const uint64_t needed = runtime_->regions_bytes() + runtime_->replicas_bytes(target);
  if (free && *free < needed)
    throw NoRoom(formatted("it needs {}, and {} is free there", format_bytes(needed), format_bytes(*free)));
  co_return turn;
}

// Until the commit the worker's own site is only read, so whatever fails, it goes on serving from there.
Task<> Worker::move_live(LiveMove& move, std::shared_ptr<Site> target, Attempt& attempt) {
  const std::shared_ptr<Site> source = context_.site;
  co_await move.make_regions(attempt.phases);
  std::optional<std::string> canary;
  if (source->place.same_type(target->place)) canary = launcher_.canary();
  std::vector<Claim> successors;
  while (std::ssize(successors) < config().replicas) {
    Claim successor = co_await launcher_.start_elsewhere(move.make_instance(), canary, attempt.phases);
    successors.push_back(std::move(successor));
  }
  co_await move.catch_up(attempt.phases);
  for (const Claim& successor : successors) {
    if (!successor->alive()) fail("{}", successor->describe_death());
  }
  move.commit();

  chore_ = {};
  fills_.clear();
  lost_.clear();
  std::list<Job> leaving;
  for (const Role role : {Role::kActive, Role::kStandby, Role::kParked, Role::kResting}) {
    for (const auto& instance : crew_.in_place(role)) leaving.emplace_back(retire(Claim(instance)));
  }
  context_.site = target;
  context_.moved_to = target->place.key();
  source->clear();
  launcher_.follow_move(source->place, canary);
  setbacks_.clear();
  for (Claim& successor : successors) promote(std::move(successor), attempt);
  for (Job& job : leaving) co_await job.join();
}

// The source's regions stay until a replica serves at the target, so after a failure the worker wakes where it was.
Task<> Worker::move_at_rest(std::shared_ptr<Site> target, Attempt& attempt) {
  const std::shared_ptr<Site> source = context_.site;
  const uint64_t generation = source->regions.generation();
  RegionMover mover(context_.host.parking, source->place, target->place, config().driver_timeout);
  co_await clone_regions(mover, *target, false);
  attempt.phases.end("copy_while_serving");
  co_await begin_parking(attempt.phases);
  const std::string moved_before = context_.moved_to;
  try {
    if (source->regions.generation() != generation) fail("its regions were loaded anew meanwhile");
    co_await clone_regions(mover, *target, true);
    attempt.phases.end("copy");
    context_.site = target;
    context_.moved_to = target->place.key();
    Claim successor;
    if (crew_.in_place(Role::kResting).empty()) {
      successor = co_await launcher_.bring_up(Role::kActive, attempt);
    } else {
      successor = co_await launcher_.rouse(attempt.phases);
      attempt.route = Route::kParked;
    }
    promote(std::move(successor), attempt);
  } catch (const Error&) {
    if (target->regions.generation() > 0) source->clear();  // the canary has found them suspect
    context_.site = source;
    context_.moved_to = moved_before;
    fire(WorkerEvent::kWake);
    throw;
  }
  source->clear();
}

Task<> Worker::clone_regions(RegionMover& mover, Site& target, bool writable) {
  std::vector<RegionHandle> regions;
  for (const auto& [name, region] : site().regions.regions()) {
    if (region.writable == writable) regions.push_back(duplicate(region));
  }
  for (RegionHandle& region : regions) {
    if (site().place.holds(region)) {
      RegionHandle copy = co_await mover.clone(duplicate(region));
      region.fd = std::move(copy.fd);
    }
    target.regions.put(std::move(region));
  }
}

// True if its GPU has disappeared, and it is to start afresh on another.
Task<bool> Worker::leave_lost_gpu() {
  Host& host = context_.host;
  const Place lost = site().place;
  if (!lost.gpu || host.driver.known_gpus().empty()) co_return false;
  try {
    const std::vector<Gpu> gpus = co_await host.driver.gpus_now();
    host.rooms.renumber(gpus);
    if (std::ranges::count(gpus, lost.gpu_uuid(), &Gpu::uuid) > 0) co_return false;
  } catch (const Error&) {
    co_return false;  // there is none to go to
  }
  if (config().command && !config().command->devices.empty()) co_return false;
  const std::vector<Place> others = co_await alternatives_to(lost, host.driver, host.config, host.rooms);
  if (site().place.key() != lost.key()) co_return true;  // another replica's attempt has seen to it
  if (others.empty()) co_return false;
  host.events.record(config().name, "gpu_lost", LogLevel::kWarning,
                     formatted("{} has disappeared; moving to {}", lost.gpu_uuid(), others.front().name()));
  launcher_.reset();
  context_.site->place = others.front();
  context_.moved_to = others.front().key();
  co_return true;
}

}  // namespace stoker
