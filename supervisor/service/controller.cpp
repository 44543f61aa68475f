// The loop that takes the steps that decide() names.

#include "supervisor/service/controller.h"

#include "base/json.h"
#include "supervisor/service/ops/ops.h"

namespace stoker {
namespace {

Task<Json> operation_for(Service& service, const Command& command) {
  if (command.activity == Activity::kRollingOut) return roll_out(service, command.rollout);
  if (command.activity == Activity::kMigrating) return migrate(service, command.devices, command.force);
  return command.activity == Activity::kParking ? park(service, command.cause) : create_snapshot(service);
}

}  // namespace

Controller::Controller(WorkerConfig config, Surroundings surroundings)
    : service_(std::move(config), std::move(surroundings)), loop_(run()) {}

const ServiceState& Controller::observe() {
  ObservedState& seen = service_.state.seen;
  service_.current->routes().observe(seen);
  seen.outgoing = static_cast<int>(service_.outgoing.size());
  seen.waiting = service_.gate.waiting();
  seen.inside = service_.gate.inside() - service_.gate.polls_inside();
  seen.last_request = service_.gate.last_left();
  seen.recoveries = static_cast<int>(std::ranges::count_if(service_.recoveries, &Job::running));
  seen.upkeep = service_.upkeep.running();
  seen.clearing = clearing_.running();
  return service_.state;
}

Task<> Controller::run() {
  while (true) {
    service_.recoveries.remove_if([](const Job& job) { return !job.running(); });
    for (const auto& version : service_.versions()) version->instances.forget_gone();
    const Step step = decide(observe(), config(), Clock::now());
    if (step.kind == Step::Kind::kWait) {
      service_.lost.clear();  // they are not to be replaced
      co_await service_.changed.wait(step.until);
    } else {
      take(step);
      service_.update();
    }
  }
}

void Controller::take(const Step& step) {
  ServiceState& state = service_.state;
  switch (step.kind) {
    case Step::Kind::kWait:
      break;
    case Step::Kind::kStart:
      state.failures = {};
      state.upkeep_failures.clear();
      service_.enter(Phase::kStarting);
      break;
    case Step::Kind::kStop:
      begin_clearing(Phase::kStopping);
      break;
    case Step::Kind::kGiveUp:
      state.wanted.running = false;
      service_.surroundings.record("failed", LogLevel::kError, "failed: " + state.failures.last,
                                   parse_json(state.failures.details, "the last try"));
      begin_clearing(Phase::kFailed);
      end_commands(service_.refusal());
      break;
    case Step::Kind::kEnter:
      service_.enter(step.phase);
      break;
    case Step::Kind::kBeginCommand:
      state.wanted.commands[step.command].begun = true;
      state.activity = state.wanted.commands[step.command].activity;
      command_ = Job(carry_out(state.wanted.commands[step.command]));
      break;
    case Step::Kind::kCancelCommand:
      command_ = {};
      state.activity = Activity::kNone;
      break;
    case Step::Kind::kWake:
      service_.enter(Phase::kWaking);
      service_.recoveries.push_back(service_.watch(stoker::wake(service_)));
      break;
    case Step::Kind::kRecover:
      service_.recoveries.push_back(service_.watch(recover(service_, take_lost(service_))));
      break;
    case Step::Kind::kDismiss:
      dismiss(service_, service_.current, service_.current->instances.in_place(step.role).back());
      break;
    case Step::Kind::kUpkeep:
      service_.upkeep = service_.watch(keep_up(service_, step.upkeep));
      break;
    case Step::Kind::kParkIdle:
      state.history.park_tried_at = Clock::now();
      submit({.activity = Activity::kParking, .cause = Command::ParkCause::kIdle});
      break;
  }
}

Task<> Controller::carry_out(Command command) {
  std::optional<Error> failure;
  Json result;
  try {
    result = co_await operation_for(service_, command);
  } catch (const Error& error) {
    failure = error;
  } catch (const std::exception& error) {
    failure = Error(error.what());
  }
  service_.state.activity = Activity::kNone;
  // A newer command may have taken this one's place, and its id.
  const auto is_this = [&command](const Command& each) { return each.id == command.id && each.begun; };
  if (std::ranges::any_of(service_.state.wanted.commands, is_this)) end_command(command.id, failure, to_text(result));
  service_.update();
}

// Cancelling an operation runs its undo, so nothing is left half done.
void Controller::begin_clearing(Phase phase) {
  command_ = {};
  service_.state.activity = Activity::kNone;
  service_.cancel_background();
  service_.enter(phase);
  clearing_ = service_.watch(clear(service_));
}

Task<Json> Controller::admit(Instant arrived, Demand& demand, std::function<Task<Json>(Router&)> serve) {
  const Gate::Pass pass = co_await service_.gate.enter(arrived, config().hold_timeout, demand);
  const std::shared_ptr<Version> version = service_.current;
  const Presence counted(demand, [this, &version](int step) {
    version->requests += step;
    if (version->requests == 0) service_.changed.notify_all();
  });
  co_return co_await serve(version->router());
}

}  // namespace stoker
