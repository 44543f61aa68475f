// The choice of a route, and the steps of each. An instance is killed by its Claim if any step throws.

#include "base/json.h"
#include "supervisor/service/launcher.h"
#include "supervisor/snapshot/rebind.h"

namespace stoker {
namespace {

using Role = Instance::Role;

// One failure points at the route; a second, by another route, at what they share.
constexpr int kCanaryFailuresToReload = 2;
// Ranks that do not survive a restore may well fault their GPUs, which is not to be tried again and again.
constexpr int kFailedProofsOfRanks = 2;

void note_slower_routes(const RouteTimes& times, Attempt& attempt) {
  for (const auto& [other, time] : times) {
    if (other < attempt.route && std::ranges::count(attempt.skipped, other, &std::pair<Route, std::string>::first) == 0)
      attempt.skipped.emplace_back(other, formatted("it has been slower, at {}", format_duration(time)));
  }
}

}  // namespace

Task<Claim> Launcher::bring_up(Role role, Attempt& attempt) {
  if (!attempt.only_snapshot.empty()) co_return co_await take_only_snapshot(attempt);
  if (role == Role::kActive && attempt.cause != Attempt::Cause::kRestart) {
    Claim roused = co_await take_resting(attempt);
    if (roused) co_return roused;
  }
  co_await check_spares(role, attempt);
  std::optional<Error> last_error;
  for (const Route route : order()) {
    const bool spare = route == Route::kStandby || route == Route::kParked;
    if (spare && role != Role::kActive) continue;
    if (!spare) co_await get_ready(attempt);
    // The store is looked at anew each time, as others may write to it.
    if (std::string why = route == Route::kSnapshot ? why_impossible(route) : why_unavailable(route); !why.empty()) {
      attempt.skipped.emplace_back(route, std::move(why));
      continue;
    }
    try {
      Claim claim = co_await take(route, role, attempt);
      if (!claim && route == Route::kCold) {
        attempt.skipped.clear();
        co_return co_await bring_up(role, attempt);
      }
      if (!claim) continue;
      if (role == Role::kStandby) co_await processes_of(*claim).leave_scratch(attempt.phases);
      attempt.route = route;
      if (context_.config.recovery.empty()) note_slower_routes(times_, attempt);
      co_return claim;
    } catch (const Error& error) {
      attempt.phases.end(formatted("failed_{}", to_string(route)));
      attempt.skipped.emplace_back(route, error.what());
      if (route != Route::kCold)
        log_warning("{}: the {} route failed: {}; trying the next", context_.config.name, to_string(route),
                    error.what());
      last_error = error;
    }
  }
  throw Error(last_error.value());  // the cold route is always tried
}

// Refuses to make a spare that would be of no use, and ends those that may not become a replica.
Task<> Launcher::check_spares(Role role, const Attempt& attempt) {
  if (role != Role::kActive) {
    if (const std::string why = inputs_.why_settled(); !why.empty()) fail_input("{}", why);
    co_return;
  }
  if (attempt.cause == Attempt::Cause::kRestart && !context_.config.command) {
    for (const auto& each : context_.instances.all()) {
      const bool spare = each->role == Role::kStandby || each->role == Role::kParked;
      if (spare && processes_of(*each).created() <= inherited_at_) each->kill();  // it runs another release's engine
    }
  }
  co_await inputs_.end_outdated_spares();
}

// The replicas that a park has put to rest come first, whatever `recovery` says.
Task<Claim> Launcher::take_resting(Attempt& attempt) {
  while (!context_.instances.in_place(Role::kResting).empty()) {
    try {
      Claim claim = co_await rouse(attempt);
      attempt.route = Route::kParked;
      co_return claim;
    } catch (const Error& error) {
      attempt.phases.end("failed_parked");
      log_warning("{}: cannot wake a parked process: {}; trying another route", context_.config.name, error.what());
    }
  }
  co_return Claim();
}

Task<> Launcher::prepare_wake() {
  const bool has_copy =
      !context_.instances.in_place(Role::kResting).empty() || !context_.instances.in_place(Role::kParked).empty();
  if (context_.slab_bytes.total() == 0 || has_copy || snapshots_.id().empty()) co_return;
  std::optional<Snapshot> snapshot = co_await snapshots_.find();
  if (!snapshot) co_return;
  Attempt attempt;
  Claim copy = co_await restore(std::move(*snapshot), Role::kResting, attempt, true);
  copy.release();
}

// Gives no instance if the store turns out to have no snapshot that can be used or, for a cold start, to have gained
// one.
Task<Claim> Launcher::take(Route route, Role role, Attempt& attempt) {
  const Instant began = Clock::now();
  const bool regions_were_resident = canary_.has_value();
  Claim claim;
  if (route == Route::kStandby || route == Route::kParked) {
    claim = co_await take_spare(route == Route::kStandby ? Role::kStandby : Role::kParked, attempt);
  } else if (route == Route::kSnapshot) {
    const std::optional<Snapshot> snapshot = co_await snapshots_.find();
    if (!snapshot) {
      attempt.skipped.emplace_back(route, snapshots_.problem());
      co_return claim;
    }
    co_await load_regions(*snapshot, attempt.phases);
    claim = co_await restore(*snapshot, role, attempt, true);
  } else {
    if (attempt.snapshot_first && lacks_snapshot()) {
      // The store has not been looked at if this route comes before that one, and another host may be writing to it.
      const SnapshotKeeper::WarmUp warm_up = co_await snapshots_.take_turn_to_warm_up();
      if (warm_up.waited) attempt.phases.end("other_warm_up");
      if (lacks_snapshot()) co_return co_await start_through_snapshot(attempt);
      if (warm_up.waited) co_return claim;
    }
    claim = co_await start_cold(role, attempt);
    if (role != Role::kParked) co_return claim;
    co_await look_for_hazards(processes_of(*claim));
    if (!why_no_checkpoint_.empty()) fail_input("{}", why_no_checkpoint_);
    co_await processes_of(*claim).suspend(attempt.phases);
  }
  if (role != Role::kParked && regions_were_resident) note_time(route, Clock::now() - began);
  co_return claim;
}

Task<Claim> Launcher::take_spare(Role spare, Attempt& attempt) {
  Claim claim(context_.instances.in_place(spare).front());
  ProcessInstance& instance = processes_of(*claim);
  instance.die_if_stopped();
  if (!instance.alive()) fail("{}", instance.describe_death());
  instance.role = Role::kActive;
  if (instance.suspended() || instance.baseline) co_await put_to_work(instance, attempt);
  co_return claim;
}

// For an instance that is suspended, or a standby that waits for its slabs.
Task<> Launcher::put_to_work(ProcessInstance& instance, Attempt& attempt) {
  const bool has_slabs = instance.baseline != nullptr;
  Task<> resuming = instance.suspended() ? instance.resume(attempt.phases) : instance.take_up_work(attempt.phases);
  co_await resuming;
  if (has_slabs) attempt.repaired_bytes = instance.repaired_bytes;
  co_await check_canary(instance, attempt);
}

Task<Claim> Launcher::restore(Snapshot snapshot, Role role, Attempt& attempt, bool proven) {
  const SnapshotInfo& info = snapshot.manifest.info;
  if (!canary_) program_.adopt(info);
  if (context_.usual_readiness == Duration::zero()) context_.usual_readiness = info.warm_up;
  Claim claim = context_.instances.add(program_.make_instance(role));
  processes_of(*claim).expected_canary = info.canary;
  const int canary_failures = canary_failures_;
  std::optional<Error> failure;
  try {
    ProcessInstance& instance = processes_of(*claim);
    instance.baseline = co_await snapshots_.baseline_of(snapshot);
    if (role == Role::kActive || role == Role::kDonor) instance.begin_repair();
    co_await instance.restore(snapshot, attempt.phases);
    co_await inputs_.adopt(instance, snapshot);
    if (role == Role::kStandby && instance.baseline) {
      co_await instance.restore_context(attempt.phases);
    } else if (role != Role::kParked && role != Role::kResting) {
      co_await put_to_work(instance, attempt);
    }
  } catch (const NoRoom&) {
    throw;
  } catch (const Occupied&) {
    throw;
  } catch (const Error& error) {
    failure = error;
  }
  if (failure) {
    const bool bad_input = failure->kind() == Error::Kind::kBadInput;
    if (bad_input && claim->pid() != 0 && !processes_of(*claim).baseline)
      throw Error(*failure);  // the model cannot be loaded; the image is sound
    claim = {};
    const bool for_good = bad_input || !proven || canary_failures_ != canary_failures;
    co_await snapshots_.note_failure(snapshot, failure->what(), for_good);
    if (!proven && context_.has_gpu_ranks() && ++failed_proofs_ >= kFailedProofsOfRanks) {
      why_no_checkpoint_ = formatted("its ranks have twice failed after a restore: {}", failure->what());
      report_missing_routes();
    }
    fail("cannot restore snapshot {}: {}", snapshot.id, failure->what());
  }
  if (!canary_) canary_ = info.canary;
  times_.try_emplace(Route::kCold, info.warm_up);
  snapshots_.use(snapshot);
  if (!proven) snapshots_.prune();
  failed_proofs_ = 0;
  attempt.snapshot = snapshot.id;
  co_return claim;
}

Task<Claim> Launcher::start_cold(Role role, Attempt& attempt) {
  if (!canary_ && regions_.has_loaded()) {  // for a restore that failed, so they are not to be trusted either
    regions_.reset();
    context_.placement->clear();
  }
  const Instant began = Clock::now();
  Claim claim = context_.instances.add(program_.make_instance(role));
  co_await processes_of(*claim).start(attempt.phases);
  if (canary_ && !canary_may_change_) {
    processes_of(*claim).expected_canary = *canary_;
    co_await check_canary(processes_of(*claim), attempt);
  } else {
    canary_ = co_await learn_canary(processes_of(*claim));
    canary_may_change_ = false;
    attempt.phases.end("canary");
  }
  // A replica may serve with inputs that are in doubt, but nothing may be kept for later that has them.
  try {
    co_await inputs_.learn(processes_of(*claim), Reading::kOwnSmallFiles);
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::kBadInput) why_no_copy_ = error.what();
    if (role != Role::kActive) throw;
    log_warning("{}: {}", context_.config.name, error.what());
    inputs_.lose_track();
  }
  if (inputs_.active()) attempt.phases.end("inputs");
  // A first start also loads and tunes, so this is an upper bound until a later one has been seen.
  note_time(Route::kCold, Clock::now() - began);
  if (context_.usual_readiness == Duration::zero()) context_.usual_readiness = Clock::now() - began;
  co_return claim;
}

Task<std::string> Launcher::learn_canary(ProcessInstance& instance) {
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
Task<Claim> Launcher::start_elsewhere(std::shared_ptr<ProcessInstance> instance, std::optional<std::string>& canary,
                                      Phases& phases) {
  Claim claim = context_.instances.add(std::move(instance));
  co_await processes_of(*claim).start(phases);
  const std::string answer = co_await learn_canary(processes_of(*claim));
  phases.end("canary");
  if (canary && answer != *canary) fail("the canary's answer there is {:.200}, not {:.200}", answer, *canary);
  canary = answer;
  co_return claim;
}

Task<> Launcher::load_regions(const Snapshot& snapshot, Phases& phases) {
  std::string damage;
  try {
    co_return co_await regions_.load(snapshot, phases);
  } catch (const CorruptImage& error) {
    damage = error.what();
  }
  co_await snapshots_.note_failure(snapshot, damage, true);
  fail("cannot restore snapshot {}: {}", snapshot.id, damage);
}

Task<Claim> Launcher::start_through_snapshot(Attempt& attempt) {
  Claim original = co_await start_cold(Role::kActive, attempt);
  ProcessInstance& instance = processes_of(*original);
  co_await look_for_hazards(instance);
  const bool in_doubt = inputs_.active() && !instance.inputs;
  if (in_doubt || !why_impossible(Route::kSnapshot).empty()) co_return original;
  bool unharmed = false;
  try {
    const Snapshot snapshot = co_await dump(instance, attempt.phases, Origin::kAutomatic);
    original = {};
    co_return co_await restore(snapshot, Role::kActive, attempt, false);
  } catch (const Error& error) {
    unharmed = dynamic_cast<const Declined*>(&error) != nullptr;
    attempt.phases.end("failed_snapshot");
    context_.host.events.record(
        context_.config.name, "snapshot_failed", LogLevel::kWarning,
        formatted("cannot take a snapshot: {}; {}", error.what(), unharmed ? "serving without one" : "starting cold"));
  }
  try {
    if (unharmed) {
      co_await put_to_work(instance, attempt);
      co_return original;
    }
  } catch (const Error& error) {
    log_warning("{}: {}; starting cold", context_.config.name, error.what());
  }
  original = {};
  co_await get_ready(attempt);
  co_return co_await start_cold(Role::kActive, attempt);
}

Task<Json> Launcher::take_snapshot(bool anew) {
  SnapshotKeeper::WarmUp warm_up;
  if (anew) {
    why_no_copy_.clear();
    co_await ask_about_criu();
  } else {
    warm_up = co_await snapshots_.take_turn_to_warm_up();
    if (!snapshots_.id().empty()) co_return Json();
  }
  Attempt attempt;
  co_await get_ready(attempt);
  if (const std::string why = why_impossible(Route::kSnapshot); !why.empty()) fail_input("{}", why);
  Claim donor = co_await start_cold(Role::kDonor, attempt);
  co_await look_for_hazards(processes_of(*donor));
  if (const std::string why = why_impossible(Route::kSnapshot); !why.empty()) fail_input("{}", why);
  Snapshot snapshot = co_await dump(processes_of(*donor), attempt.phases, anew ? Origin::kUser : Origin::kAutomatic);
  donor = {};
  co_await restore(snapshot, Role::kDonor, attempt, false);
  Json reply{{"id", snapshot.id}, {"worker", context_.config.name}, {"path", snapshot.path}, {"bytes", snapshot.bytes}};
  co_return reply;
}

Task<Claim> Launcher::take_only_snapshot(Attempt& attempt) {
  co_await get_ready(attempt);
  if (const std::string why = why_impossible(Route::kSnapshot); !why.empty()) fail("{}", why);
  const Snapshot snapshot = co_await snapshots_.find(attempt.only_snapshot);
  co_await load_regions(snapshot, attempt.phases);
  attempt.route = Route::kSnapshot;
  co_return co_await restore(snapshot, Role::kActive, attempt, true);
}

Task<> Launcher::look_for_hazards(ProcessInstance& instance) {
  why_no_checkpoint_ = co_await instance.why_no_checkpoint();
  if (why_no_copy_.empty()) why_no_copy_ = co_await instance.why_no_copy();
  report_missing_routes();
}

Task<Snapshot> Launcher::dump(ProcessInstance& donor, Phases& phases, Origin origin) {
  const Duration warm_up = Clock::now() - donor.created();
  co_await donor.suspend(phases);
  Inputs inputs = co_await inputs_.learn(donor, Reading::kAll);  // with what its hooks have done
  RegionKeeper::Capture regions = co_await regions_.capture(donor, inputs);
  Snapshot snapshot = co_await snapshots_.write(donor, warm_up, origin, std::move(inputs));
  regions_.save(snapshot, std::move(regions));
  phases.end("dump");
  co_return snapshot;
}

Task<> Launcher::check_canary(ProcessInstance& instance, Attempt& attempt) {
  std::string problem;
  try {
    const std::string answer = co_await instance.run_canary();
    attempt.phases.end("canary");
    if (answer == instance.expected_canary) {
      canary_failures_ = 0;
      co_return;
    }
    problem = formatted("the canary's answer is {:.200}, not {:.200}", answer, instance.expected_canary);
    program_.empty_cache(true);
  } catch (const Error& error) {
    if (instance.alive() || instance.death().fault != Fault::Kind::kBadMemory) throw;
    problem = formatted("the canary failed: {}", error.what());
  }
  // The replicas that serve are left as they are by a rollout that fails, and by an instance that shares nothing with
  // them.
  const bool beside_replicas =
      (attempt.cause == Attempt::Cause::kRestart || !instance.has_regions()) && context_.instances.serving() > 0;
  if (beside_replicas) problem += "; if the answer is meant to change, use `stoker restart --cold`";
  if (++canary_failures_ >= kCanaryFailuresToReload && !beside_replicas) {
    context_.host.events.record(context_.config.name, "regions_dropped", LogLevel::kWarning,
                                "the canary has failed twice, so the regions are suspect; loading them again");
    reset();
  }
  fail("{}", problem);
}

}  // namespace stoker
