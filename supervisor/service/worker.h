#pragma once

#include <deque>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "supervisor/policy/lifecycle.h"
#include "supervisor/service/launcher.h"

namespace stoker {

class RegionMover;

// One named service: keeps its replicas serving and its spares ready, and carries out what the operator asks of it.
// An operation goes on if its caller is cancelled. Keep it in a shared_ptr, and stop it before destroying it.
class Worker : public Tenant, public std::enable_shared_from_this<Worker> {
 public:
  Worker(Host& host, WorkerConfig config);
  Worker(Worker&&) = delete;

  const WorkerConfig& config() const { return context_.config; }
  WorkerState state() const { return state_; }
  bool running() const;

  // These return once the worker serves, waking it if need be, and throw an Error if it fails or is stopped first.
  // Requests are held from the start, but no instance is launched until `predecessor`, if any, has stepped down.
  Task<> start(std::shared_ptr<Worker> predecessor = nullptr);
  Task<> wake();
  // Replaces each replica without dropping a request, with copies of that snapshot if an id is given.
  Task<> restart(std::string snapshot_id = {});
  Task<Snapshot> create_snapshot();

  Task<> scale(int replicas);
  // Returns once it holds no memory of its device. After an Error it serves as before.
  Task<> park();
  // `force` allows a move to the device that it is on. After an Error it is where it was.
  Task<> migrate(Place target, bool force);
  bool uses(const Place& place) const;
  // Moves it to the best of the other devices.
  Task<> leave_device();
  // Copies of the regions that a snapshot of it needs, in host memory.
  Task<std::vector<RegionHandle>> copy_regions();

  // Returns once every process has been reaped and every region dropped.
  Task<> stop();
  // The same for a worker that gets no more requests. Those that it holds are TurnedAway, and it still recovers from
  // failures while the others finish.
  Task<> step_down();

  // Takes new values for the keys that do not shape an instance.
  void reconfigure(const WorkerConfig& config);
  // Whether its GPU could hold another worker of the same size.
  Task<bool> has_room_for_a_twin();

  Task<> serve(Exchange& exchange);
  Json status() const;

  // For an exec of the supervisor. While it is frozen it begins no work of its own, and while its requests are paused
  // they stand still. It can be bequeathed once it is settled and they are at rest. inherit() takes the place of
  // start().
  void freeze(bool frozen);
  void pause_requests(bool paused) { runtime_->set_paused(paused); }
  std::string why_unsettled() const;
  bool has_requests_inside() const { return gate_.inside() > 0; }
  bool requests_at_rest() const { return runtime_->at_rest(); }
  Json bequeath(const KeepFd& keep) const;
  void inherit(const Json& saved, const TakeFd& take);
  std::vector<const Sandbox*> sandboxes() const;
  Task<> resume(Exchange& exchange, const Json& saved);

  const Site& site() const override { return *context_.site; }
  Occupant occupancy() const override;
  Task<> make_way() override;

 private:
  // What is done in the background while the worker is ready.
  enum class Chore : uint8_t { kStandby, kSnapshot, kParked };
  enum class ParkCause : uint8_t { kCommand, kIdle, kRoom };

  struct Setbacks {
    int count = 0;
    std::string last;
  };

  // worker.cpp: the lifecycle
  void fire(WorkerEvent event);
  size_t serving() const { return crew_.in_place(Instance::Role::kActive).size(); }
  std::string refusal() const;
  void update_gate();
  Task<> close(bool drain);
  Task<> take_over_from(Worker& predecessor);
  Task<> until_serving(size_t replicas);
  Task<> until_settled();
  Task<> perform(Task<> operation);
  Task<> replace_replicas(std::string snapshot_id);
  Task<> replace_with_a_pause(std::shared_ptr<Instance> old, std::string snapshot_id);
  Task<> snapshot_into(std::shared_ptr<Snapshot> result);

  // status.cpp
  Json cost_of(Route route) const;
  Json describe(Route route) const;

  // upkeep.cpp: keeping the numbers right
  void on_death(const std::shared_ptr<Instance>& instance);
  Task<> reconcile();
  void keep_numbers();
  void trim(Instance::Role role, int wanted);
  Task<> replace(std::shared_ptr<Instance> lost);
  Task<> fill(Attempt attempt);
  Task<> explain_death(std::shared_ptr<Instance> lost);
  bool out_of_tries(const Attempt& attempt) const;
  bool standby_waits() const { return launcher_.why_unavailable(Route::kStandby).empty(); }
  Task<> back_off(Phases& phases);
  Task<Claim> obtain(std::string snapshot_id, Attempt& attempt);
  void promote(Claim claim, Attempt& attempt);
  void record_promotion(pid_t pid, const Attempt& attempt);
  Task<> retire(Claim claim);
  std::optional<Chore> next_chore() const;
  Task<> do_chore(Chore chore);

  // parking.cpp
  Task<> go_to_rest(ParkCause cause);
  Task<> begin_parking(Phases& phases);
  Task<> put_to_rest(Claim replica);
  Task<> save_regions(bool writable_too);
  Task<> count_resting_processes();
  Instant park_if_idle();
  bool wanted() const { return gate_.waiting() > 0 || wakers_ > 0; }
  Task<> wake_up();
  Task<> restore_regions();
  Task<> make_room_after_failure();
  void hold_turn(Rooms::Turn turn);

  // migration.cpp
  Task<> move(Place target, bool force);
  Task<> require_room_to_wake(Place target);
  Task<Rooms::Turn> claim_room(Place target);
  Task<> move_live(LiveMove& move, std::shared_ptr<Site> target, Attempt& attempt);
  Task<> move_at_rest(std::shared_ptr<Site> target, Attempt& attempt);
  Task<> clone_regions(RegionMover& mover, Site& target, bool writable);
  Task<bool> leave_lost_gpu();

  WorkerContext context_;
  Gate gate_;
  std::unique_ptr<Runtime> runtime_;
  Crew crew_;
  Launcher launcher_;

  WorkerState state_ = WorkerState::kStopped;
  Condition changed_;
  int failures_ = 0;  // in a row
  std::string last_failure_;
  uint64_t progress_at_failure_ = 0;
  Instant promoted_at_;
  Instant inherited_at_;

  bool paused_ = false;    // an operation is holding requests, and looks after the replicas itself
  bool draining_ = false;  // one is holding new requests until the others have ended
  bool on_trial_ = false;  // if it fails to start, its predecessor gets the requests that it holds
  bool frozen_ = false;
  Instant drained_by_ = kNever;
  int operations_ = 0;                          // running or waiting their turn
  std::deque<std::shared_ptr<Instance>> lost_;  // replicas that have died and are yet to be replaced
  std::map<Chore, Setbacks> setbacks_;

  int wakers_ = 0;      // commands that are waiting for it to serve
  std::string holdup_;  // why a wake has no room yet
  Instant idle_park_tried_;
  Duration park_time_{};  // the last one's, less what was done while it served
  Duration wake_time_{};
  std::shared_ptr<Parked> resting_processes_;

  std::shared_ptr<Json> last_recovery_;
  std::shared_ptr<Json> last_park_;
  std::map<Route, uint64_t> recoveries_;
  std::map<Route, std::map<std::string, Duration>> recovery_time_;  // summed, by phase
  std::map<std::string, uint64_t> moves_{{"parks", 0}, {"wakes", 0}, {"migrations", 0}};

  Mutex operating_;
  bool allocating_regions_ = false;
  Job restoring_;
  std::list<Job> fills_;
  Job chore_;
  JobSet tasks_;
  Job closing_;
};

}  // namespace stoker
