#pragma once

#include <optional>
#include <string>
#include <vector>

#include "supervisor/async/mutex.h"
#include "supervisor/instance/runtime.h"
#include "supervisor/policy/routes.h"
#include "supervisor/service/attempt.h"
#include "supervisor/service/snapshot_keeper.h"

namespace stoker {

// The routes: how one worker comes by an instance that has passed the canary.
class Launcher {
 public:
  Launcher(WorkerContext& context, Crew& crew, Runtime& runtime)
      : context_(context), crew_(crew), runtime_(runtime), snapshots_(context, runtime) {}

  // Tries each route in turn, and throws the last one's Error. A parked spare comes back suspended. With
  // `snapshot_first`, a cold start that a snapshot could have spared writes one, and the instance is its first copy.
  Task<Claim> bring_up(Instance::Role role, Attempt& attempt, bool snapshot_first = false);
  // An active instance from a replica that is resting. There must be one.
  Task<Claim> rouse(Phases& phases) { return take_spare(Instance::Role::kResting, phases); }
  // Starts an instance on another site than the worker's. It must give `canary`, or sets that if there is none.
  Task<Claim> start_elsewhere(std::shared_ptr<Instance> instance, std::optional<std::string>& canary, Phases& phases);
  // The worker is on another device now, where the canary's answer is this.
  void follow_move(const Place& before, std::optional<std::string> canary);
  // An active instance from that snapshot alone, which becomes the worker's.
  Task<Claim> bring_up_from(std::string snapshot_id, Attempt& attempt);

  // Starts an instance for the purpose, dumps it, and proves the snapshot by restoring it.
  Task<Snapshot> take_snapshot(Origin origin);
  // Takes one unless the store has one that will do.
  Task<> ensure_snapshot();

  // Whether the model or program is no longer what the instances and regions were made from.
  Task<bool> files_changed();
  // Kills every instance and drops the regions. The next instance starts from the files.
  void reset(bool files_changed = false);

  // Until then, instances must start one at a time, because the first sets the tuning and the canary's answer.
  bool has_reference() const { return canary_.has_value(); }
  std::optional<std::string> canary() const { return canary_may_change_ ? std::nullopt : canary_; }
  bool lacks_snapshot() const;
  std::vector<Route> order() const { return order_routes(context_.config.recovery, times_); }
  const RouteTimes& times() const { return times_; }
  const std::string& snapshot_id() const { return snapshots_.id(); }
  bool is_prepared() const { return stamps_.has_value(); }
  uint64_t snapshot_bytes() const { return snapshots_.bytes(); }
  // These are empty if the route can be taken now, and if this host and program allow it at all.
  std::string why_unavailable(Route route) const;
  std::string why_impossible(Route route) const;

  // For an exec of the supervisor.
  Json bequeath() const;
  void inherit(const Json& saved);

 private:
  using Stamps = std::vector<std::string>;

  bool may_take(Route route) const;
  Task<> prepare(Phases& phases, bool may_reset);
  Task<Stamps> stamp_files() const;
  void report_missing_routes();
  void note_time(Route route, Duration time);

  Task<Claim> take(Route route, Instance::Role role, Attempt& attempt, bool snapshot_first);
  Task<Claim> take_resting(Attempt& attempt);
  Task<Claim> take_spare(Instance::Role spare, Phases& phases);
  Task<Claim> restore(Snapshot snapshot, Instance::Role role, Attempt& attempt, bool proven);
  Task<Claim> start_cold(Instance::Role role, Phases& phases);
  Task<std::string> learn_canary(Instance& instance);
  Task<Claim> start_through_snapshot(Attempt& attempt);
  Task<std::string> provide_regions(const Snapshot& snapshot, Phases& phases);
  Task<> look_for_hazards(Instance& instance);
  Task<Snapshot> dump(Claim donor, Phases& phases, Origin origin);
  Task<> check_canary(Instance& instance, Phases& phases);

  WorkerContext& context_;
  Crew& crew_;
  Runtime& runtime_;
  SnapshotKeeper snapshots_;

  Mutex preparing_;
  std::optional<Stamps> stamps_;  // of the runtime's files, once it has been prepared
  std::string why_no_criu_;
  std::string why_no_checkpoint_;
  std::string reported_;
  std::optional<std::string> canary_;
  bool canary_may_change_ = false;  // it is that of another release's engine
  int canary_failures_ = 0;         // in a row
  RouteTimes times_;
};

}  // namespace stoker
