// How a Worker gives up its device's memory, and gets it back.

#include "base/finally.h"
#include "base/json.h"
#include "supervisor/memory/region_mover.h"
#include "supervisor/process/procfs.h"
#include "supervisor/service/worker.h"

namespace stoker {
namespace {

using Role = Instance::Role;

constexpr int kRestoreTries = 3;
constexpr Duration kQuietWait = std::chrono::seconds(5);  // a shorter wait for room is an ordinary swap
// A start that takes longer than this has most likely taken its memory, and should keep nobody waiting.
constexpr Duration kLongestTurn = std::chrono::seconds(10);

// Their place on disk is the worker's snapshot.
class RestingProcesses : public Parked {
 public:
  explicit RestingProcesses(const std::vector<std::shared_ptr<Instance>>& instances)
      : instances_(instances.begin(), instances.end()) {}

  uint64_t ram_bytes() const override {
    uint64_t bytes = 0;
    for (const auto& instance : resting()) bytes += instance->resting_bytes;
    return bytes;
  }

  Task<> leave_ram() override {
    for (const auto& instance : resting()) instance->kill();
    co_return;
  }

 private:
  std::vector<std::shared_ptr<Instance>> resting() const {
    std::vector<std::shared_ptr<Instance>> found;
    for (const auto& each : instances_) {
      const std::shared_ptr<Instance> instance = each.lock();
      if (instance && instance->alive() && instance->role == Role::kResting) found.push_back(instance);
    }
    return found;
  }

  std::vector<std::weak_ptr<Instance>> instances_;
};

Task<> ignoring_errors(Task<> task) {
  try {
    co_await task;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it has been recorded
  }
}

Task<> hold(Rooms::Turn /*turn*/) { co_await sleep_for(kLongestTurn); }

}  // namespace

Task<> Worker::park() {
  if (!running()) fail("{}; start it first", refusal());
  co_await perform(go_to_rest(ParkCause::kCommand));
}

Task<> Worker::wake() {
  if (!running()) fail("{}; start it first", refusal());
  co_await until_serving(1);
}

Task<> Worker::make_way() {
  if (operations_ == 0) co_await perform(go_to_rest(ParkCause::kRoom));
}

Occupant Worker::occupancy() const {
  uint64_t bytes = site().resident_bytes();
  const uint64_t each = runtime_->replicas_bytes(site().place) / config().replicas;
  for (const auto& instance : crew_.all()) {
    // One of unknown size still counts.
    if (context_.gpu() && !instance->gone() && !instance->suspended()) bytes += std::max<uint64_t>(each, 1);
  }
  return {.bytes = bytes,
          .pinned = config().pinned || !runtime_->why_no_parking().empty(),
          .settled = state_ == WorkerState::kReady && operations_ == 0 && !gate_.has_marked(),
          .busy = gate_.busy(),
          .awake_since = promoted_at_,
          .last_used = std::max(gate_.last_left(), promoted_at_),
          .swap_time = park_time_ + wake_time_};
}

// Gives the time to look again.
Instant Worker::park_if_idle() {
  const Duration limit = config().park_after;
  const bool occupied = state_ != WorkerState::kReady || operations_ > 0 || !fills_.empty() || chore_.running();
  if (limit == Duration::zero() || occupied || frozen_) return kNever;
  if (gate_.busy()) return after(limit);
  const Instant due = std::max({gate_.last_left(), promoted_at_, idle_park_tried_}) + limit;
  if (Clock::now() < due) return due;
  idle_park_tried_ = Clock::now();
  tasks_.spawn(ignoring_errors(perform(go_to_rest(ParkCause::kIdle))));
  return kNever;
}

Task<> Worker::go_to_rest(ParkCause cause) {
  if (cause == ParkCause::kCommand) co_await until_settled();
  if (state_ != WorkerState::kReady) co_return;
  Phases phases;
  Instant stopped_serving;
  try {
    if (const std::string why = runtime_->why_no_parking(); !why.empty()) fail_input("{}", why);
    const Instant last_left = gate_.last_left();
    co_await save_regions(false);
    phases.end("copy_while_serving");
    if (cause == ParkCause::kIdle && (gate_.busy() || gate_.last_left() != last_left)) co_return;

    stopped_serving = Clock::now();
    co_await begin_parking(phases);
    co_await save_regions(true);
    phases.end("copy");
  } catch (const Error& error) {
    fire(WorkerEvent::kWake);  // if it had got as far as parking; its regions are still there
    idle_park_tried_ = Clock::now();
    const std::string message = formatted("cannot park {}: {}", config().name, error.what());
    context_.host.events.record(config().name, "park_failed", LogLevel::kWarning, message);
    throw Error(message, error.kind());
  }
  const uint64_t freed = site().resident_bytes();
  co_await context_.site->parked.evict();
  co_await crew_.until_dead_are_gone();
  resting_processes_.reset();
  if (!launcher_.snapshot_id().empty()) co_await count_resting_processes();  // or else they have no place on disk
  phases.end("release");
  park_time_ = Clock::now() - stopped_serving;
  fire(WorkerEvent::kRest);

  constexpr std::array kCauses{"command", "idle", "room"};
  constexpr std::array kWhy{"", " as it was idle", " to make room"};
  const auto index = static_cast<size_t>(cause);
  Json details = to_json(phases);
  details["cause"] = kCauses.at(index);
  context_.host.events.record(config().name, "parked", LogLevel::kInfo,
                              formatted("parked{}, in {}, with {} of regions", kWhy.at(index),
                                        format_duration(phases.total()), format_bytes(freed)),
                              details);
  details["time"] = format_time(WallClock::now());
  last_park_ = std::make_shared<Json>(std::move(details));
  ++moves_["parks"];
}

// Lets the requests in progress finish, and takes every process off the device. If they do not finish in time it throws
// an Error, and the worker serves as before.
Task<> Worker::begin_parking(Phases& phases) {
  {
    draining_ = true;
    update_gate();
    const Finally reopen([this] {
      draining_ = false;
      update_gate();
    });
    // The requests that are held meanwhile must not run out of patience.
    const Duration limit = std::min(context_.host.config.drain_timeout, config().hold_timeout / 2);
    const Instant deadline = after(limit);
    while (gate_.inside() > 0 || state_ != WorkerState::kReady) {
      Condition& awaited = gate_.inside() > 0 ? gate_.changed() : changed_;
      const bool notified = co_await awaited.wait(deadline);
      if (notified) continue;
      gate_.mark();  // no swap tries again while these run
      if (gate_.inside() == 0) fail("it was still {} after {}", to_string(state_), format_duration(limit));
      fail("{} of its requests had not ended after {}", gate_.inside(), format_duration(limit));
    }
    fire(WorkerEvent::kPark);
  }
  phases.end("drain");

  chore_ = {};
  fills_.clear();
  lost_.clear();
  for (const auto& standby : crew_.in_place(Role::kStandby)) standby->kill();
  std::list<Job> resting;
  for (const auto& replica : crew_.in_place(Role::kActive)) resting.emplace_back(put_to_rest(Claim(replica)));
  for (Job& job : resting) co_await job.join();
  phases.end("checkpoint");
}

// One that cannot be checkpointed is ended, and the wake takes another route.
Task<> Worker::put_to_rest(Claim replica) {
  replica->leaving = true;
  co_await replica->withdraw();
  try {
    const std::string why = co_await replica->why_no_checkpoint();
    if (!why.empty()) {
      log_info("{}: ending pid {}, which cannot be checkpointed: {}", config().name, replica->pid(), why);
      co_await replica->end_gracefully();
      co_return;
    }
    Phases own;
    co_await replica->suspend(own);
  } catch (const Error& error) {
    log_warning("{}: ending pid {}, which was not checkpointed: {}", config().name, replica->pid(), error.what());
    co_return;
  }
  replica->leaving = false;
  replica->role = Role::kResting;
  replica->resting_bytes = anonymous_bytes(replica->pids());
  replica.release();
}

Task<> Worker::save_regions(bool writable_too) {
  std::map<std::string, std::vector<Extent>> parts;
  for (const auto& [name, region] : site().regions.regions()) {
    if (site().place.holds(region) && (writable_too || !region.writable)) parts[name] = runtime_->used_parts(region);
  }
  for (auto& [name, extents] : parts)
    co_await context_.site->parked.save(name, std::move(extents), config().driver_timeout);
}

Task<> Worker::count_resting_processes() {
  resting_processes_ = std::make_shared<RestingProcesses>(crew_.in_place(Role::kResting));
  co_await context_.host.parking.admit(resting_processes_);
}

// The regions come back beside the process, which waits for them only when it is ready to attach them.
Task<> Worker::wake_up() {
  Attempt attempt(Attempt::Cause::kWake);
  Instant log_at = after(kQuietWait);
  const auto keep_waiting = [this, &log_at](const std::string& holdup) {
    if (Clock::now() > log_at) {
      log_info("{}: waiting to wake, as {}", config().name, holdup);
      log_at = kNever;
    }
    holdup_ = holdup;
    update_gate();
    changed_.notify_all();
    return wanted();
  };
  const uint64_t bytes = site().parked.evicted_bytes() + runtime_->replicas_bytes(site().place);
  const Rooms::Request request{&site(), site().place, bytes, false, keep_waiting};
  try {
    const Finally clear([this] { holdup_.clear(); });
    // After a park that failed, the room is still its own.
    if (site().resident_bytes() == 0) hold_turn(co_await context_.host.rooms.make_room(request));
  } catch (const NoRoom&) {
    fire(WorkerEvent::kRest);
    co_return;
  }
  // The driver serves one process at a time, so a restore that began sooner would hold up the first region's
  // allocation.
  allocating_regions_ = static_cast<bool>(context_.gpu());
  restoring_ = Job(restore_regions());
  while (allocating_regions_) co_await changed_.wait();
  attempt.phases.end("room");
  co_await fill(std::move(attempt));
}

Task<> Worker::restore_regions() {
  const std::function<void()> allocated = [this] {
    allocating_regions_ = false;
    changed_.notify_all();
  };
  const Finally at_the_latest(allocated);
  std::string problem;
  for (int tries = 0; tries < kRestoreTries; ++tries) {
    try {
      co_await context_.site->parked.restore(config().driver_timeout, allocated);
      co_return;
    } catch (const Error& error) {
      problem = error.what();
    }
    co_await sleep_for(backoff(tries + 1, config().restart_backoff));
  }
  context_.host.events.record(config().name, "regions_dropped", LogLevel::kWarning,
                              formatted("cannot bring back its parked regions: {}; loading them again", problem));
  launcher_.reset();
}

// A program's size is known only once it has run, so one that has never fitted is given all that can be had.
Task<> Worker::make_room_after_failure() {
  const uint64_t all =
      context_.gpu() ? context_.gpu()->total_bytes : budget_of(context_.host.config, site().place).value_or(0);
  if (all == 0 || (!context_.gpu() && !config().command) || serving() > 0 || context_.host.config.workers.size() == 1)
    co_return;
  // What several have half loaded would otherwise keep all of them from starting.
  if (config().command && !launcher_.has_reference()) launcher_.reset();
  const uint64_t known = runtime_->replicas_bytes(site().place);
  try {
    hold_turn(co_await runtime_->make_room(known != 0 ? known : all));
  } catch (const NoRoom& error) {
    log_warning("{}: {}", config().name, error.what());
  }
}

void Worker::hold_turn(Rooms::Turn turn) { context_.turn = Job(hold(std::move(turn))); }

Task<std::vector<RegionHandle>> Worker::copy_regions() {
  co_await wake();
  const Place host;
  std::vector<RegionHandle> regions;
  for (const RegionStore* store : {&context_.site->regions, &context_.host.shared_regions}) {
    for (const auto& [name, region] : store->regions()) {
      const auto uses_it = [&region](const auto& instance) { return instance->uses_region(region.name); };
      if (std::ranges::any_of(crew_.all(), uses_it)) regions.push_back(duplicate(region));
    }
  }
  RegionMover mover(context_.host.parking, site().place, host, config().driver_timeout);
  for (RegionHandle& region : regions) {
    if (region.device == "cpu") continue;
    RegionHandle copy = co_await mover.clone(duplicate(region));
    region.fd = std::move(copy.fd);
  }
  co_return regions;
}

}  // namespace stoker
