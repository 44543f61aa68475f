#pragma once

#include <deque>
#include <list>

#include "base/log.h"
#include "supervisor/async/job.h"
#include "supervisor/service/version.h"

namespace stoker {

// What a worker needs of its supervisor.
struct Surroundings {
  std::function<std::shared_ptr<Version>(const WorkerConfig&, Gate&)> make_version;
  // Writes an event and its details, and logs its message.
  std::function<void(std::string_view, LogLevel, const std::string&, const Json&)> record;
  std::function<Duration()> drain_timeout;
};

// One worker's state, with the objects that the state describes. The controller and its operations share it.
struct Service {
  Service(WorkerConfig initial, Surroundings supervisor);
  Service(Service&&) = delete;

  // Call this after any change: it sets the gate, and wakes the controller and all who wait on `changed`.
  void update();
  void enter(Phase next);
  std::string refusal() const;

  std::shared_ptr<Version> make_version(const WorkerConfig& wanted);
  // Puts a config in force whose keys shape no instance, or whose version is the current one.
  void adopt(const WorkerConfig& wanted);
  // The current one first, then the candidate and those that are outgoing.
  std::vector<std::shared_ptr<Version>> versions() const;
  // Runs an operation, and wakes the controller when it has ended.
  Job watch(Task<> operation);
  // Cancels the recoveries and the upkeep.
  void cancel_background();

  ServiceState state;
  WorkerConfig config;  // as the file has it
  Surroundings surroundings;
  Condition changed;
  Gate gate;

  std::shared_ptr<Version> current;    // never null
  std::shared_ptr<Version> candidate;  // that a rollout is proving
  std::list<std::shared_ptr<Version>> outgoing;
  std::deque<std::shared_ptr<Instance>> lost;  // replicas that have died and are yet to be replaced

  int successors_in_doubt = 0;  // rollouts whose old replicas may yet save state that the new ones lack

  JobSet endings;  // of instances and versions. They are never cancelled.
  std::list<Job> recoveries;
  Job upkeep;
};

// Whether the two differ only in keys that can change under running instances.
bool same_program(const WorkerConfig& a, const WorkerConfig& b);

}  // namespace stoker
