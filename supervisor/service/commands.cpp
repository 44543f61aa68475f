// The commands: each changes what is wanted of the worker, and waits until that has come about.

#include "base/json.h"
#include "supervisor/service/controller.h"
#include "supervisor/service/ops/ops.h"

namespace stoker {

void Controller::require_running() const {
  if (!service_.state.wanted.running) fail("{}; start it first", service_.refusal());
}

Task<> Controller::start() {
  service_.state.wanted.running = true;
  service_.update();
  co_await wake();
}

Task<> Controller::wake() {
  require_running();
  if (const Command* parking =
          service_.state.wanted.pending(Activity::kParking)) {  // or the older command would have the last word
    const std::shared_ptr<Outcome> parked = outcomes_.at(parking->id);
    while (!parked->ended) co_await service_.changed.wait();
  }
  co_await until_serving(service_, 1, false);
}

Task<> Controller::stop() {
  ServiceState& state = service_.state;
  const Command next_start{.activity = Activity::kRollingOut, .rollout = {wanted_config()}};
  state.wanted.running = state.failures.exhausted = false;
  end_commands("the worker was stopped meanwhile");
  if (next_start.rollout.config != config()) submit(next_start);
  service_.update();
  while (state.phase == Phase::kStopping || (state.phase != Phase::kStopped && !state.wanted.running))
    co_await service_.changed.wait();
}

Task<> Controller::scale(int replicas) {
  ServiceState& state = service_.state;
  state.wanted.next_replicas.reset();
  state.failures.beside_others = 0;
  state.wanted.replicas = service_.current->config.replicas = replicas;
  service_.update();
  if (!state.wanted.running || state.phase == Phase::kParked) co_return;
  co_await until_serving(service_, replicas, false);
  while (state.wanted.running && state.seen.serving() > state.wanted.replicas) co_await service_.changed.wait();
}

const WorkerConfig& Controller::wanted_config() const {
  const Command* command = service_.state.wanted.pending(Activity::kRollingOut);
  return command != nullptr ? command->rollout.config : config();
}

Task<> Controller::restart(std::string snapshot_id, bool cold) {
  if (!service_.state.wanted.running && snapshot_id.empty() && !cold) return start();
  service_.state.wanted.running = true;
  return roll_out({.config = wanted_config(), .replace = true, .cold = cold, .snapshot = std::move(snapshot_id)});
}

Task<bool> Controller::reload(WorkerConfig config, bool retry_if_failed) {
  ServiceState& state = service_.state;
  const bool same_config = config == wanted_config();
  const bool retry = retry_if_failed && !state.wanted.running && state.failures.exhausted;
  if (same_config && !state.wanted.running) {
    if (retry) co_await start();
    co_return retry;
  }
  if (retry) state.wanted.running = true;
  if (same_config) {
    const std::shared_ptr<Version> newest = service_.candidate ? service_.candidate : service_.current;
    const std::string changed = co_await newest->routes().changed_file();
    if (!state.wanted.running || config != wanted_config()) co_return false;  // a newer command has come
    if (changed.empty()) {
      const Command* under_way = service_.state.wanted.pending(Activity::kRollingOut);
      if (under_way != nullptr) co_await result_of(outcomes_.at(under_way->id));
      co_return under_way != nullptr;
    }
  }
  Task<> rolling_out = roll_out({.config = std::move(config)});
  co_await rolling_out;
  co_return true;
}

// A rollout takes the place of an earlier one. That one's caller gets the new result if it asked for no other thing.
Task<> Controller::roll_out(Rollout rollout) {
  WantedState& wanted = service_.state.wanted;
  const Command* older = wanted.pending(Activity::kRollingOut);
  if (older == nullptr) wanted.next_replicas.reset();
  if (rollout.config.replicas != wanted_config().replicas) wanted.next_replicas = rollout.config.replicas;
  Command command{.activity = Activity::kRollingOut};
  if (older != nullptr) {
    const Rollout& was = older->rollout;
    rollout.replace = rollout.replace || was.replace;
    rollout.cold = rollout.cold || (was.cold && rollout.snapshot.empty());
    const bool asked_only_for_a_restart = was.config == config() && was.snapshot.empty() && was.devices.empty();
    const bool follows =
        asked_only_for_a_restart ||
        (was.config == rollout.config && was.snapshot == rollout.snapshot && was.devices == rollout.devices);
    if (follows) {
      command.id = older->id;
      std::erase_if(wanted.commands, [&command](const Command& each) { return each.id == command.id; });
    } else {
      supersede(*older);
    }
  }
  command.rollout = std::move(rollout);
  const std::shared_ptr<Outcome> outcome = submit(std::move(command));
  co_await result_of(outcome);
}

Task<> Controller::park(Command::ParkCause cause) {
  const WantedState& wanted = service_.state.wanted;
  const bool idle = wanted.running && wanted.commands.empty() && state() == WorkerState::kReady;
  if (cause == Command::ParkCause::kRoom && !idle) co_return;
  require_running();
  const std::shared_ptr<Outcome> outcome = submit({.activity = Activity::kParking, .cause = cause});
  co_await result_of(outcome);
}

Task<> Controller::migrate(std::vector<std::string> devices, bool force) {
  require_running();
  if (const Command* older = service_.state.wanted.pending(Activity::kMigrating)) supersede(*older);
  const std::shared_ptr<Outcome> outcome =
      submit({.activity = Activity::kMigrating, .devices = devices, .force = force});
  co_await result_of(outcome);
}

Task<> Controller::start_anew_on(std::vector<std::string> devices) {
  require_running();
  return roll_out({.config = wanted_config(), .devices = std::move(devices)});
}

Task<Json> Controller::create_snapshot() {
  require_running();
  const std::shared_ptr<Outcome> outcome = submit({.activity = Activity::kSnapshotting});
  co_return co_await result_of(outcome);
}

void Controller::supersede(const Command& older) {
  end_command(older.id, Error(formatted("a newer command for {} has taken this one's place", config().name)));
}

std::shared_ptr<Controller::Outcome> Controller::submit(Command command) {
  if (command.id == 0) outcomes_[command.id = next_command_++] = std::make_shared<Outcome>();
  service_.state.wanted.commands.push_back(command);
  service_.update();
  return outcomes_.at(command.id);
}

// The next command need not wait for what this one has replaced to end, but its caller does.
Task<Json> Controller::result_of(std::shared_ptr<Outcome> outcome) {
  while (!outcome->ended) co_await service_.changed.wait();
  if (outcome->error) throw Error(*outcome->error);
  co_await until_replaced_are_gone(service_);
  while (service_.successors_in_doubt > 0) co_await service_.changed.wait();
  co_return parse_json(outcome->result, "the command's result");
}

void Controller::end_command(uint64_t id, std::optional<Error> error, std::string result) {
  *outcomes_.extract(id).mapped() = {true, std::move(error), std::move(result)};
  std::erase_if(service_.state.wanted.commands, [id](const Command& command) { return command.id == id; });
}

void Controller::end_commands(const std::string& why) {
  while (!outcomes_.empty()) end_command(outcomes_.begin()->first, Error(why));
}

}  // namespace stoker
