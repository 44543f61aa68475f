// The steps of each route. An instance is killed by its Claim if any step throws.

#include "supervisor/memory/region_mover.h"
#include "supervisor/service/launcher.h"
#include "supervisor/snapshot/saved_regions.h"

namespace stoker {
namespace {

using Role = Instance::Role;

// One failure points at the route; a second, by another route, at what they share.
constexpr int kCanaryFailuresToReload = 2;

}  // namespace

// Gives no instance if the store turns out to have no snapshot that can be used or, for a cold start, to have gained
// one.
Task<Claim> Launcher::take(Route route, Role role, Attempt& attempt, bool snapshot_first) {
  const Instant began = Clock::now();
  const bool regions_were_resident = has_reference();
  Claim claim;
  if (route == Route::kStandby || route == Route::kParked) {
    claim = co_await take_spare(route == Route::kStandby ? Role::kStandby : Role::kParked, attempt.phases);
  } else if (route == Route::kSnapshot) {
    const std::optional<Snapshot> snapshot = co_await snapshots_.find();
    std::string why = snapshots_.problem();
    if (snapshot) why = co_await provide_regions(*snapshot, attempt.phases);
    if (!why.empty()) {
      attempt.skipped.emplace_back(route, why);
      co_return claim;
    }
    claim = co_await restore(*snapshot, role, attempt, true);
  } else {
    if (snapshot_first && lacks_snapshot()) {
      // The store has not been looked at if this route comes before that one, and another host may be writing to it.
      const SnapshotKeeper::WarmUp warm_up = co_await snapshots_.take_turn_to_warm_up();
      if (warm_up.waited) attempt.phases.end("other_warm_up");
      if (lacks_snapshot()) co_return co_await start_through_snapshot(attempt);
      if (warm_up.waited) co_return claim;
    }
    claim = co_await start_cold(role, attempt.phases);
    if (role != Role::kParked) co_return claim;
    co_await look_for_hazards(*claim);
    if (!why_no_checkpoint_.empty()) fail_input("{}", why_no_checkpoint_);
    co_await claim->suspend(attempt.phases);
  }
  if (role != Role::kParked && regions_were_resident) note_time(route, Clock::now() - began);
  co_return claim;
}

Task<Claim> Launcher::take_spare(Role spare, Phases& phases) {
  Claim claim(crew_.in_place(spare).front());
  claim->role = Role::kActive;
  if (claim->suspended()) {
    co_await claim->resume(phases);
    co_await check_canary(*claim, phases);
  }
  co_return claim;
}

Task<Claim> Launcher::restore(Snapshot snapshot, Role role, Attempt& attempt, bool proven) {
  const SnapshotInfo& info = snapshot.manifest.info;
  if (!canary_) runtime_.adopt(info);
  Claim claim = crew_.add(runtime_.make_instance(role));
  claim->expected_canary = info.canary;
  const int canary_failures = canary_failures_;
  std::optional<Error> failure;
  try {
    co_await claim->restore(snapshot, attempt.phases);
    if (role != Role::kParked) {
      co_await claim->resume(attempt.phases);
      co_await check_canary(*claim, attempt.phases);
    }
  } catch (const NoRoom&) {
    throw;
  } catch (const Error& error) {
    failure = error;
  }
  if (failure) {
    const bool bad_input = failure->kind() == Error::Kind::kBadInput;
    if (bad_input && claim->pid() != 0) throw Error(*failure);  // the model cannot be loaded; the image is sound
    claim = {};
    const bool for_good = bad_input || !proven || canary_failures_ != canary_failures;
    co_await snapshots_.note_failure(snapshot, failure->what(), for_good);
    fail("cannot restore snapshot {}: {}", snapshot.id, failure->what());
  }
  if (!canary_) canary_ = info.canary;
  times_.try_emplace(Route::kCold, info.warm_up);
  snapshots_.use(snapshot);
  if (!proven) snapshots_.prune();
  attempt.snapshot = snapshot.id;
  co_return claim;
}

Task<Claim> Launcher::start_cold(Role role, Phases& phases) {
  const Instant began = Clock::now();
  Claim claim = crew_.add(runtime_.make_instance(role));
  co_await claim->start(phases);
  if (canary_ && !canary_may_change_) {
    claim->expected_canary = *canary_;
    co_await check_canary(*claim, phases);
  } else {
    canary_ = co_await learn_canary(*claim);
    canary_may_change_ = false;
    phases.end("canary");
  }
  // A first start also loads and tunes, so this is an upper bound until a later one has been seen.
  note_time(Route::kCold, Clock::now() - began);
  co_return claim;
}

Task<std::string> Launcher::learn_canary(Instance& instance) {
  instance.expected_canary = co_await instance.run_canary();
  const std::string again = co_await instance.run_canary();
  if (again != instance.expected_canary) {
    fail_input(
        "the canary's answer differs from one run to the next; give `canary` a request, or a `pointer` to a "
        "part of its answer, that does not");
  }
  co_return again;
}

// A wrong answer here says nothing against the regions that the worker serves from.
Task<Claim> Launcher::start_elsewhere(std::shared_ptr<Instance> instance, std::optional<std::string>& canary,
                                      Phases& phases) {
  Claim claim = crew_.add(std::move(instance));
  co_await claim->start(phases);
  const std::string answer = co_await learn_canary(*claim);
  phases.end("canary");
  if (canary && answer != *canary) fail("the canary's answer there is {:.200}, not {:.200}", answer, *canary);
  canary = answer;
  co_return claim;
}

// Loads the regions that came with an imported snapshot, if they are missing. Says why it cannot be restored, if so.
Task<std::string> Launcher::provide_regions(const Snapshot& snapshot, Phases& phases) {
  const SnapshotInfo& info = snapshot.manifest.info;
  if (runtime_.why_no_regions(info).empty() || !has_saved_regions(snapshot)) co_return runtime_.why_no_regions(info);
  Task<std::vector<RegionHandle>> opening = in_thread([snapshot] { return open_saved_regions(snapshot); });
  std::vector<RegionHandle> saved = co_await opening;
  const Place host;
  for (RegionHandle& file : saved) {
    RegionStore& store = context_.host.store_for(file.name, *context_.site);
    const std::string device = std::exchange(file.device, "cpu");
    RegionMover mover(context_.host.parking, host, device == "cpu" ? host : context_.place(),
                      context_.config.driver_timeout);
    if (store.has_or_awaits(file.name)) continue;
    RegionHandle region = co_await mover.clone(std::move(file));
    region.device = device;
    if (!store.has_or_awaits(region.name)) store.put(std::move(region));
  }
  phases.end("load_regions");
  co_return runtime_.why_no_regions(info);
}

Task<Claim> Launcher::start_through_snapshot(Attempt& attempt) {
  Claim original = co_await start_cold(Role::kActive, attempt.phases);
  co_await look_for_hazards(*original);
  if (!why_no_checkpoint_.empty()) co_return original;
  try {
    const Snapshot snapshot = co_await dump(std::move(original), attempt.phases, Origin::kAutomatic);
    co_return co_await restore(snapshot, Role::kActive, attempt, false);
  } catch (const Error& error) {
    attempt.phases.end("failed_snapshot");
    context_.host.events.record(context_.config.name, "snapshot_failed", LogLevel::kWarning,
                                formatted("cannot take a snapshot: {}; starting cold", error.what()));
  }
  co_await prepare(attempt.phases, true);
  co_return co_await start_cold(Role::kActive, attempt.phases);
}

Task<Snapshot> Launcher::take_snapshot(Origin origin) {
  Attempt attempt;
  co_await prepare(attempt.phases, false);
  if (const std::string why = why_impossible(Route::kSnapshot); !why.empty()) fail_input("{}", why);
  Claim donor = co_await start_cold(Role::kDonor, attempt.phases);
  co_await look_for_hazards(*donor);
  if (!why_no_checkpoint_.empty()) fail_input("{}", why_no_checkpoint_);
  Snapshot snapshot = co_await dump(std::move(donor), attempt.phases, origin);
  co_await restore(snapshot, Role::kDonor, attempt, false);
  co_return snapshot;
}

Task<> Launcher::ensure_snapshot() {
  const SnapshotKeeper::WarmUp warm_up = co_await snapshots_.take_turn_to_warm_up();
  if (snapshots_.id().empty()) co_await take_snapshot(Origin::kAutomatic);
}

Task<Claim> Launcher::bring_up_from(std::string snapshot_id, Attempt& attempt) {
  co_await prepare(attempt.phases, true);
  if (const std::string why = why_impossible(Route::kSnapshot); !why.empty()) fail("{}", why);
  const Snapshot snapshot = co_await snapshots_.find(snapshot_id);
  const std::string why = co_await provide_regions(snapshot, attempt.phases);
  if (!why.empty()) fail("{}", why);
  attempt.route = Route::kSnapshot;
  co_return co_await restore(snapshot, Role::kActive, attempt, true);
}

Task<> Launcher::look_for_hazards(Instance& instance) {
  why_no_checkpoint_ = co_await instance.why_no_checkpoint();
  report_missing_routes();
}

Task<Snapshot> Launcher::dump(Claim donor, Phases& phases, Origin origin) {
  const Duration warm_up = Clock::now() - donor->created();
  co_await donor->suspend(phases);
  Snapshot snapshot = co_await snapshots_.write(*donor, warm_up, origin);
  phases.end("dump");
  co_return snapshot;
}

Task<> Launcher::check_canary(Instance& instance, Phases& phases) {
  std::string problem;
  try {
    const std::string answer = co_await instance.run_canary();
    phases.end("canary");
    if (answer == instance.expected_canary) {
      canary_failures_ = 0;
      co_return;
    }
    problem = formatted("the canary's answer is {:.200}, not {:.200}", answer, instance.expected_canary);
    runtime_.distrust_regions();
  } catch (const Error& error) {
    if (instance.alive() || instance.death().fault != Fault::Kind::kBadMemory) throw;
    problem = formatted("the canary failed: {}", error.what());
  }
  if (++canary_failures_ >= kCanaryFailuresToReload) {
    context_.host.events.record(context_.config.name, "regions_dropped", LogLevel::kWarning,
                                "the canary has failed twice, so the regions are suspect; loading them again");
    reset();
  }
  fail("{}", problem);
}

}  // namespace stoker
