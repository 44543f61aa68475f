#include "supervisor/service/worker.h"

#include "base/finally.h"
#include "supervisor/runtimes/builtin/engine_runtime.h"
#include "supervisor/runtimes/command/command_runtime.h"

namespace stoker {
namespace {

std::unique_ptr<Runtime> make_runtime(WorkerContext& context, Crew& crew, Gate& gate) {
  if (context.config.command) return std::make_unique<CommandRuntime>(context, crew, gate);
  return std::make_unique<EngineRuntime>(context, crew, gate);
}

// How an operation ended, for a caller that may have gone.
struct Outcome {
  std::optional<Error> error{Error("the worker was stopped meanwhile")};
  bool ended = false;
  Condition changed;
};

// `done` is released when the task ends or is cancelled, even before it has begun.
Task<> run_in_turn(Task<> operation, Mutex& turn, std::shared_ptr<Outcome> done) {
  const Mutex::Lock lock = co_await turn.lock();
  try {
    co_await operation;
    done->error.reset();
  } catch (const Error& error) {
    done->error = error;
  }
}

Task<> explained(Task<> operation, std::string what_failed) {
  try {
    co_await operation;
  } catch (const Error& error) {
    throw Error(formatted("{}: {}", what_failed, error.what()), error.kind());
  }
}

}  // namespace

Worker::Worker(Host& host, WorkerConfig config)
    : context_(host, std::move(config)),
      runtime_(make_runtime(context_, crew_, gate_)),
      crew_(context_, [this](const std::shared_ptr<Instance>& instance) { on_death(instance); }),
      launcher_(context_, crew_, *runtime_) {
  update_gate();
}

void Worker::fire(WorkerEvent event) {
  const Transition step = transition(state_, event);
  state_ = step.next;
  update_gate();
  changed_.notify_all();
  switch (step.action) {
    case WorkerAction::kNone:
      break;
    case WorkerAction::kLaunch:
      failures_ = 0;
      last_failure_.clear();
      setbacks_.clear();
      gate_.turn_away(false);
      drained_by_ = kNever;
      context_.host.rooms.enroll(weak_from_this());
      tasks_.spawn(reconcile());
      break;
    case WorkerAction::kWake:
      fills_.emplace_back(wake_up());
      break;
    case WorkerAction::kDrain:
    case WorkerAction::kClear:
      closing_ = Job(close(step.action == WorkerAction::kDrain));
      break;
  }
}

bool Worker::running() const { return admission(state_) != Admission::kRefuse; }

std::string Worker::refusal() const {
  if (state_ == WorkerState::kFailed) return formatted("the worker {} has failed: {}", config().name, last_failure_);
  const std::string_view state = state_ == WorkerState::kBackoff ? "backing off" : to_string(state_);
  if (state_ == WorkerState::kWaking && !holdup_.empty())
    return formatted("the worker {} cannot wake: {}", config().name, holdup_);
  const std::string cause = last_failure_.empty() || !running() ? "" : ", after: " + last_failure_;
  return formatted("the worker {} is {}{}", config().name, paused_ && running() ? "restarting" : state, cause);
}

void Worker::update_gate() {
  const bool holding = running() ? paused_ || draining_ : on_trial_;
  gate_.set(holding ? Admission::kHold : admission(state_), refusal());
}

Task<> Worker::close(bool drain) {
  chore_ = {};
  fills_.clear();
  tasks_ = {};
  restoring_ = {};
  context_.turn = {};
  lost_.clear();
  if (drain) {
    const Instant deadline = std::min(drained_by_, after(context_.host.config.drain_timeout));
    const auto drained = [this] { return gate_.inside() == 0 || serving() == 0; };
    co_await gate_.changed().until(drained, deadline);
  }
  runtime_->abort_requests();
  std::list<Job> retiring;
  const std::vector<std::shared_ptr<Instance>> replicas = crew_.in_place(Instance::Role::kActive);
  for (const auto& instance : replicas) retiring.emplace_back(instance->end_gracefully());
  for (Job& job : retiring) co_await job.join();
  launcher_.reset();
  co_await crew_.until_dead_are_gone();
  co_await gate_.changed().until([this] { return gate_.inside() == 0; }, after(std::chrono::seconds(1)));
  if (state_ == WorkerState::kStopping && last_recovery_) {
    context_.host.events.record(config().name, "stopped", LogLevel::kInfo, "stopped");
  }
  fire(WorkerEvent::kEmpty);
}

Task<> Worker::start(std::shared_ptr<Worker> predecessor) {
  while (closing_.running()) co_await closing_.join();
  fire(WorkerEvent::kStart);
  Task<> starting = predecessor ? take_over_from(*predecessor) : until_serving(1);
  co_await starting;
}

Task<> Worker::take_over_from(Worker& predecessor) {
  on_trial_ = paused_ = true;
  const Finally over([this] {
    on_trial_ = false;
    update_gate();
  });
  co_await predecessor.step_down();
  paused_ = false;
  changed_.notify_all();
  co_await until_serving(1);
}

Task<> Worker::step_down() {
  gate_.turn_away(true);
  drained_by_ = after(context_.host.config.drain_timeout);
  co_await gate_.changed().until([this] { return gate_.inside() == 0 || !running(); }, drained_by_);
  co_await stop();
}

Task<> Worker::stop() {
  fire(WorkerEvent::kStop);
  while (state_ == WorkerState::kStopping) co_await changed_.wait();
}

Task<> Worker::until_serving(size_t replicas) {
  ++wakers_;
  const Finally done([this] { --wakers_; });
  changed_.notify_all();
  const Instant patience = after(config().hold_timeout);
  while (running() && (in_parking(state_) || serving() < std::min<size_t>(replicas, config().replicas))) {
    if (!holdup_.empty() && Clock::now() > patience) fail("{}", refusal());
    if (failures_ > config().restart_limit && state_ == WorkerState::kReady) {
      fail("only {} of {} replicas are serving: {}", serving(), replicas, last_failure_);
    }
    co_await changed_.wait();
  }
  if (state_ == WorkerState::kFailed) fail("cannot start {}: {}", config().name, last_failure_);
  if (!running()) fail("{}", refusal());
}

// Until it is ready or parked.
Task<> Worker::until_settled() {
  while (running() && state_ != WorkerState::kReady && state_ != WorkerState::kParked) co_await changed_.wait();
  if (!running()) fail("{}", refusal());
}

// Runs an operation as the worker's own task, which a stop cancels, after those that were asked for before it.
Task<> Worker::perform(Task<> operation) {
  const auto outcome = std::make_shared<Outcome>();
  ++operations_;
  const auto announce = [this, outcome](Outcome* /*same*/) {
    --operations_;
    changed_.notify_all();
    outcome->ended = true;
    outcome->changed.notify_all();
  };
  tasks_.spawn(run_in_turn(std::move(operation), operating_, std::shared_ptr<Outcome>(outcome.get(), announce)));
  while (!outcome->ended) co_await outcome->changed.wait();
  if (outcome->error) throw Error(*outcome->error);
}

Task<> Worker::restart(std::string snapshot_id) {
  const bool was_running = running();
  co_await start();
  if (was_running || (!snapshot_id.empty() && snapshot_id != launcher_.snapshot_id())) {
    Task<> replacing = perform(replace_replicas(std::move(snapshot_id)));
    co_await explained(std::move(replacing), "cannot restart " + config().name);
  }
}

Task<> Worker::scale(int replicas) {
  context_.config.replicas = replicas;
  changed_.notify_all();
  if (!running() || state_ == WorkerState::kParked) co_return;
  co_await until_serving(replicas);
  while (running() && std::cmp_greater(serving(), config().replicas)) co_await changed_.wait();
}

void Worker::reconfigure(const WorkerConfig& config) {
  context_.config = config;  // a copy onto equal values, so what instances refer to inside `command` stays in place
  setbacks_.clear();
  changed_.notify_all();
}

Task<bool> Worker::has_room_for_a_twin() {
  if (const auto left = context_.host.rooms.budget_left(site().place)) co_return *left >= site().resident_bytes();
  if (!context_.gpu() || !running()) co_return true;
  const uint64_t needed =
      runtime_->instance_gpu_bytes() * (config().replicas + config().standby) + site().resident_bytes();
  const uint64_t free = co_await context_.host.driver.free_bytes(context_.gpu()->uuid);
  co_return free > needed + needed / 8;
}

Task<Snapshot> Worker::create_snapshot() {
  if (!running()) fail("{}; start it first", refusal());
  const auto result = std::make_shared<Snapshot>();
  co_await explained(perform(snapshot_into(result)), "cannot take a snapshot of " + config().name);
  co_return *result;
}

Task<> Worker::snapshot_into(std::shared_ptr<Snapshot> result) {
  co_await until_serving(1);
  *result = co_await launcher_.take_snapshot(Origin::kUser);
}

Task<> Worker::replace_replicas(std::string snapshot_id) {
  co_await until_serving(1);
  const bool changed = co_await launcher_.files_changed();
  if (changed) {
    co_await replace_with_a_pause(nullptr, snapshot_id);
    co_return;
  }
  for (const auto& instance : crew_.all()) {
    const bool spare = instance->role == Instance::Role::kStandby || instance->role == Instance::Role::kParked;
    if (spare && !config().command && instance->created() <= inherited_at_)
      instance->kill();  // another release's engine
  }
  const std::vector<std::shared_ptr<Instance>> replicas = crew_.in_place(Instance::Role::kActive);
  for (const std::shared_ptr<Instance>& old : replicas) {
    const bool spare_waits = snapshot_id.empty() && standby_waits();
    const bool room = co_await runtime_->has_room();
    if (!room && !spare_waits) {
      co_await replace_with_a_pause(old, snapshot_id);
      continue;
    }
    Attempt attempt(Attempt::Cause::kRestart, old->pid());
    Claim successor = co_await obtain(snapshot_id, attempt);
    promote(std::move(successor), attempt);
    co_await retire(Claim(old));
  }
}

// Holds new requests while one replica, or with no `old` every instance and region, is replaced.
Task<> Worker::replace_with_a_pause(std::shared_ptr<Instance> old, std::string snapshot_id) {
  paused_ = true;
  update_gate();
  const Finally resume([this] {
    paused_ = false;
    fire(serving() == 0 ? WorkerEvent::kDown : WorkerEvent::kUp);
  });
  co_await gate_.changed().until([this] { return gate_.inside() == 0; }, after(context_.host.config.drain_timeout));
  const std::vector<std::shared_ptr<Instance>> leaving =
      old ? std::vector(1, old) : crew_.in_place(Instance::Role::kActive);
  for (const auto& instance : leaving) co_await retire(Claim(instance));
  if (!old) launcher_.reset(true);
  Attempt attempt(Attempt::Cause::kRestart, leaving.empty() ? 0 : leaving.front()->pid());
  Claim successor = co_await obtain(snapshot_id, attempt);
  promote(std::move(successor), attempt);
}

Task<> Worker::serve(Exchange& exchange) {
  const Instant arrived = Clock::now();
  const int limit = context_.host.config.limits.max_queue;
  if (std::cmp_greater_equal(gate_.waiting() + gate_.inside(), limit)) {
    exchange.refuse(429, formatted("{} has {} requests already, which is its max_queue", config().name, limit),
                    "queue_full", {{"Retry-After", "1"}});
    co_return;
  }
  if (state_ == WorkerState::kParked) changed_.notify_all();
  const Gate::Pass pass = co_await gate_.enter(arrived, config().hold_timeout);
  co_await runtime_->serve(exchange, arrived);
}

}  // namespace stoker
