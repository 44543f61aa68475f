#pragma once

#include <optional>
#include <string>
#include <vector>

#include "supervisor/async/mutex.h"
#include "supervisor/instance/program.h"
#include "supervisor/policy/routes.h"
#include "supervisor/service/input_tracker.h"
#include "supervisor/service/region_keeper.h"
#include "supervisor/service/snapshot_keeper.h"
#include "supervisor/service/version.h"

namespace stoker {

// The routes of a version that has real processes.
class Launcher : public Routes {
 public:
  Launcher(WorkerContext& context, Program& program, Router& router);

  Task<> prepare() override;
  Task<std::string> changed_file() override;
  Task<Claim> bring_up(Instance::Role role, Attempt& attempt) override;
  Task<Json> take_snapshot(bool anew) override;
  Task<> prepare_wake() override;
  void reset() override;
  void observe(ObservedState& seen) const override;
  Task<Overlap> overlap() override;
  Task<bool> is_outdated(std::shared_ptr<Instance> instance) override;
  bool knows_its_files() const override {
    return !context_.config.command || (inputs_.active() && !inputs_.incomplete());
  }

  // For `status`. The look goes on in the background if it has not ended by the deadline.
  Task<> look_for_change(Instant deadline);
  const std::string& last_change() const { return last_change_; }

  // An active instance from a replica that is resting. There must be one.
  Task<Claim> rouse(Attempt& attempt) { return take_spare(Instance::Role::kResting, attempt); }
  // Starts an instance on another placement than the worker's. It must give `canary`, or sets that if there is none.
  Task<Claim> start_elsewhere(std::shared_ptr<ProcessInstance> instance, std::optional<std::string>& canary,
                              Phases& phases);
  // The worker is on another device now, where the canary's answer is this.
  void follow_move(const Place& before, std::optional<std::string> canary);

  bool is_prepared() const { return stamps_.has_value(); }
  std::optional<std::string> canary() const { return canary_may_change_ ? std::nullopt : canary_; }
  std::vector<Route> order() const { return order_routes(context_.config.recovery, times_); }
  const RouteTimes& times() const { return times_; }
  const std::string& snapshot_id() const { return snapshots_.id(); }
  const Baseline* baseline() const { return snapshots_.baseline(); }
  RegionKeeper& saved_regions() { return regions_; }
  uint64_t snapshot_bytes() const { return snapshots_.bytes(); }
  // These are empty if the route can be taken now, and if this host and program allow it at all.
  std::string why_unavailable(Route route) const;
  std::string why_impossible(Route route) const;

  // For an exec of the supervisor.
  Json serialize() const;
  void inherit(const Json& saved);

 private:
  bool may_take(Route route) const;
  bool lacks_snapshot() const;
  Task<> get_ready(Attempt& attempt);
  Task<> ask_about_criu();
  void use_stamps(std::vector<FileStamp> stamps);
  Task<> hash_large_files();
  Task<std::string> compare_named_files();
  Task<std::string> changed_named_file();
  Task<> note_change();
  void on_state_saved(bool snapshot_is_void);
  void report_missing_routes();
  void note_time(Route route, Duration time);

  Task<Claim> take(Route route, Instance::Role role, Attempt& attempt);
  Task<Claim> take_only_snapshot(Attempt& attempt);
  Task<> check_spares(Instance::Role role, const Attempt& attempt);
  Task<Claim> take_resting(Attempt& attempt);
  Task<Claim> take_spare(Instance::Role spare, Attempt& attempt);
  Task<Claim> restore(Snapshot snapshot, Instance::Role role, Attempt& attempt, bool proven);
  Task<Claim> start_cold(Instance::Role role, Attempt& attempt);
  Task<std::string> learn_canary(ProcessInstance& instance);
  Task<Claim> start_through_snapshot(Attempt& attempt);
  Task<> load_regions(const Snapshot& snapshot, Phases& phases);
  Task<> look_for_hazards(ProcessInstance& instance);
  Task<Snapshot> dump(ProcessInstance& donor, Phases& phases, Origin origin);
  Task<> put_to_work(ProcessInstance& instance, Attempt& attempt);
  Task<> check_canary(ProcessInstance& instance, Attempt& attempt);

  WorkerContext& context_;
  Program& program_;
  Router& router_;
  SnapshotKeeper snapshots_;
  RegionKeeper regions_;
  InputTracker inputs_;

  Mutex preparing_;
  std::optional<std::vector<FileStamp>> stamps_;  // of the program's files, once it has been prepared
  std::string why_no_criu_;
  std::string why_no_checkpoint_;
  std::string why_no_copy_;
  std::string reported_;
  std::string last_change_;
  std::optional<std::string> canary_;
  bool canary_may_change_ = false;  // it is that of another release's engine, or of older saved state
  Instant inherited_at_;
  int canary_failures_ = 0;  // in a row
  int failed_proofs_ = 0;    // of new snapshots, in a row
  RouteTimes times_;
  Condition looked_;
  Job looking_;
  Job hashing_;
};

}  // namespace stoker
