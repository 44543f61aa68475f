// What a worker's controller does next, from the worker's state alone.

#include <algorithm>

#include "supervisor/service/state.h"

namespace stoker {
namespace {

using Kind = Step::Kind;
using Role = Instance::Role;

// A rollout may be the cure for whatever keeps the worker from serving, so it waits for nothing.
bool can_begin(const Command& command, const ServiceState& state) {
  if (command.activity == Activity::kRollingOut) return true;
  return state.phase == Phase::kParked ? !state.wanted.awake
                                       : state.phase == Phase::kRunning && state.seen.serving() > 0;
}

std::optional<Step> next_for_commands(const ServiceState& state) {
  const std::vector<Command>& commands = state.wanted.commands;
  if (state.activity != Activity::kNone) {
    // A replica whose checkpoint is cut short is lost, so a command that has been superseded finishes that first.
    if (state.phase == Phase::kParking || std::ranges::any_of(commands, &Command::begun)) return std::nullopt;
    return Step{Kind::kCancelCommand};
  }
  // These phases belong to a command, which must have failed or been cancelled.
  if (state.phase == Phase::kDraining || state.phase == Phase::kParking || state.phase == Phase::kReplacing) {
    const bool on_device = state.phase == Phase::kDraining || state.seen.serving() > 0;
    return Step{.kind = Kind::kEnter, .phase = on_device ? Phase::kRunning : Phase::kParked};
  }
  for (size_t i = 0; i < commands.size(); ++i) {
    if (can_begin(commands[i], state)) return Step{.kind = Kind::kBeginCommand, .command = i};
  }
  return std::nullopt;
}

std::optional<Step> next_for_instances(const ServiceState& state, const WorkerConfig& config) {
  const ObservedState& seen = state.seen;
  if (state.phase == Phase::kStarting) {
    if (seen.recoveries == 0 && state.activity == Activity::kNone) return Step{Kind::kRecover};
    return std::nullopt;
  }
  // The first instance goes alone: the others use its tuning, its canary and its snapshot.
  const int replicas = seen.has_reference ? state.wanted.replicas : 1;
  if (seen.serving() + seen.recoveries < replicas) return Step{Kind::kRecover};
  const bool complete = seen.serving() >= state.wanted.replicas && seen.recoveries == 0;
  for (const auto& [role, most] : {std::pair{Role::kActive, state.wanted.replicas},
                                   {Role::kStandby, config.standby},
                                   {Role::kParked, config.parked},
                                   {Role::kResting, complete ? 0 : seen.count(Role::kResting)}}) {
    if (seen.count(role) > most) return Step{.kind = Kind::kDismiss, .role = role};
  }
  return std::nullopt;
}

Step next_in_background(const ServiceState& state, const WorkerConfig& config, Instant now) {
  const ObservedState& seen = state.seen;
  Step wait;
  for (const auto& [upkeep, lacking] :
       {std::pair{Upkeep::kStandby, seen.count(Role::kStandby) < config.standby},
        {Upkeep::kSnapshot, seen.lacks_snapshot},
        {Upkeep::kParkedSpare, seen.count(Role::kParked) < config.parked && seen.can_checkpoint}}) {
    if (!lacking) continue;
    const Instant due = state.upkeep_failures.contains(upkeep) ? state.upkeep_failures.at(upkeep).retry_at : now;
    if (due <= now) return {.kind = Kind::kUpkeep, .upkeep = upkeep};
    wait.until = std::min(wait.until, due);
  }
  const bool in_use = seen.waiting + seen.inside > 0 || state.wanted.waiters > 0 || !state.wanted.commands.empty();
  if (config.park_after == Duration::zero() || in_use) return wait;
  const Instant idle_since = std::max({seen.last_request, state.history.promoted_at, state.history.park_tried_at});
  const Instant due = idle_since + config.park_after;
  if (due <= now) return {Kind::kParkIdle};
  wait.until = std::min(wait.until, due);
  return wait;
}

}  // namespace

Step decide(const ServiceState& state, const WorkerConfig& config, Instant now) {
  const ObservedState& seen = state.seen;
  const WantedState& wanted = state.wanted;
  if (seen.clearing) return {};
  const bool off = state.phase == Phase::kStopped || state.phase == Phase::kFailed;
  if (off && wanted.running) return {Kind::kStart};
  if (!wanted.running) {
    if (!off || (state.phase == Phase::kFailed && !state.failures.exhausted)) return {Kind::kStop};
    return next_for_commands(state).value_or(Step());  // a reload changes what the next start will run
  }

  if (const std::optional<Step> step = next_for_commands(state)) return *step;
  if (state.phase == Phase::kParking || state.phase == Phase::kReplacing) return {};
  if (state.failures.exhausted) return {wanted.pending(Activity::kRollingOut) != nullptr ? Kind::kWait : Kind::kGiveUp};
  if (state.phase == Phase::kParked) {
    // After a failed rollout, the new version must give back the device's memory first.
    const bool needed = wanted.awake ? seen.outgoing == 0 : seen.waiting > 0 || wanted.waiters > 0;
    return {needed ? Kind::kWake : Kind::kWait};
  }
  if (state.phase == Phase::kWaking) return {};

  if (const std::optional<Step> step = next_for_instances(state, config)) return *step;
  const bool replacing = state.activity == Activity::kRollingOut || state.activity == Activity::kMigrating;
  if (state.phase != Phase::kRunning || seen.recoveries > 0 || seen.upkeep || replacing || wanted.frozen) return {};
  return next_in_background(state, config, now);
}

}  // namespace stoker
