// How a worker moves to other devices.

#include "base/json.h"
#include "base/text.h"
#include "supervisor/service/ops/ops.h"

namespace stoker {
namespace {

using Role = Instance::Role;

// The replicas serve until their successors are ready, and then hand their requests over.
Task<Json> move_live(Service& service, Move& move, Attempt& attempt) {
  std::vector<Successor> successors;
  while (std::ssize(successors) < service.state.wanted.replicas) {
    Claim claim = co_await move.start_replica(attempt);
    successors.push_back({std::move(claim), attempt});
  }
  co_await move.copy_the_rest(attempt.phases);
  require_one_alive(successors);
  Json ends = move.commit();

  service.cancel_background();
  for (const Role role : {Role::kActive, Role::kStandby, Role::kParked, Role::kResting}) {
    for (const auto& old : service.current->instances.in_place(role)) dismiss(service, service.current, old);
  }
  service.state.upkeep_failures.clear();
  for (Successor& successor : successors) promote(service, std::move(successor.claim), attempt);
  co_return ends;
}

// The replicas are checkpointed, and come back on the target. After a failure decide() wakes the worker where it was.
Task<Json> move_at_rest(Service& service, Move& move, Attempt& attempt) {
  const std::string unfinished = co_await drain(service);
  if (!unfinished.empty()) fail("{}", unfinished);
  attempt.phases.end("drain");
  service.state.wanted.awake = true;
  service.enter(Phase::kParking);
  co_await take_off_device(service);
  attempt.phases.end("checkpoint");
  service.enter(Phase::kReplacing);
  co_await move.copy_the_rest(attempt.phases);
  Claim successor = co_await move.start_replica(attempt);
  if (!successor->alive()) fail("{}", successor->describe_death());
  Json ends = move.commit();
  promote(service, std::move(successor), attempt);
  co_return ends;
}

Task<Json> move_version(Service& service, Move& move, Attempt& attempt) {
  if (service.state.phase == Phase::kParked) {
    const bool can_stay_parked = co_await move.can_wake_there();
    if (can_stay_parked && service.state.phase == Phase::kParked) co_return move.commit();
  }
  co_await until_replaced_are_gone(service);
  co_await until_serving(service, 1);
  const std::string changed = co_await service.current->routes().changed_file();
  if (!changed.empty()) fail_input("{}; run `stoker restart {}` first", changed, service.config.name);
  co_await move.copy_while_serving(attempt.phases);
  Task<Json> moving = move.live() ? move_live(service, move, attempt) : move_at_rest(service, move, attempt);
  co_return co_await moving;
}

}  // namespace

Task<Json> migrate(Service& service, std::vector<std::string> devices, bool force) {
  Attempt attempt(Attempt::Cause::kMigrate);
  try {
    const std::unique_ptr<Move> move = co_await service.current->memory().plan_move(devices, force);
    Json details = co_await move_version(service, *move, attempt);
    details.update(to_json(attempt.phases));
    record_move(service, details);
    co_return Json();
  } catch (const Error& error) {
    throw record_failed_move(service, devices, error);
  }
}

void record_move(Service& service, const Json& details) {
  const std::string message =
      formatted("moved from {} to {}", details["from"].get<std::string>(), details["to"].get<std::string>());
  ++service.state.history.counts["migrations"];
  service.surroundings.record("migrated", LogLevel::kInfo, message, details);
}

Error record_failed_move(Service& service, const std::vector<std::string>& devices, const Error& error) {
  const std::string message =
      formatted("cannot move {} to {}: {}", service.config.name, join(devices, ","), error.what());
  service.surroundings.record("migration_failed", LogLevel::kWarning, message, Json::object());
  return Error(message, error.kind());
}

}  // namespace stoker
