#include "supervisor/service/service.h"

#include "base/finally.h"
#include "supervisor/service/ops/ops.h"

namespace stoker {
namespace {

bool same_devices(const WorkerConfig& a, const WorkerConfig& b) {
  const auto gpus = [](const WorkerConfig& worker) {
    return worker.command ? std::pair(gpu_count(*worker.command), worker.command->devices)
                          : std::pair(size_t{1}, std::vector<int>());
  };
  return a.device == b.device && gpus(a) == gpus(b);
}

}  // namespace

Service::Service(WorkerConfig initial, Surroundings supervisor)
    : config(std::move(initial)), surroundings(std::move(supervisor)) {
  state.wanted.replicas = config.replicas;
  gate.on_change = [this] { changed.notify_all(); };
  current = make_version(config);
  update();
}

void Service::update() {
  state.seen.in_place.clear();
  for (const auto& instance : current->instances.all()) state.seen.in_place[instance->role] += instance->in_place();
  gate.set(admission(state), refusal(), in_parking(shown_state(state)));
  changed.notify_all();
}

void Service::enter(Phase next) {
  stoker::enter(state, next);
  if (next == Phase::kRunning) state.wanted.awake = false;
  update();
}

std::string Service::refusal() const {
  const std::string& failure = state.failures.last;
  const WorkerState shown = shown_state(state);
  if (shown == WorkerState::kFailed) return formatted("the worker {} has failed: {}", config.name, failure);
  if (!state.wanted.running)
    return formatted("the worker {} is {}", config.name, shown == WorkerState::kStopped ? "stopped" : "stopping");
  if (!state.holdup.empty()) return formatted("the worker {} cannot wake: {}", config.name, state.holdup);
  std::string_view doing = shown == WorkerState::kBackoff ? "backing off" : to_string(shown);
  if (state.phase == Phase::kDraining || state.phase == Phase::kReplacing) doing = "being replaced, moved or parked";
  return formatted("the worker {} is {}{}{}", config.name, doing, failure.empty() ? "" : ", after: ", failure);
}

std::shared_ptr<Version> Service::make_version(const WorkerConfig& wanted) {
  const std::shared_ptr<Version> version = surroundings.make_version(wanted, gate);
  version->config.replicas = state.wanted.next_replicas.value_or(state.wanted.replicas);
  if (current && same_devices(current->config, wanted)) version->moved_to = current->moved_to;
  if (current) version->snapshots_from = current->snapshots_from;
  version->instances.on_change = [this, weak = std::weak_ptr(version)](const std::shared_ptr<Instance>& instance) {
    if (instance->state() == Instance::State::kDead) note_death(*this, weak.lock(), instance);
    update();
  };
  return version;
}

void Service::adopt(const WorkerConfig& wanted) {
  config = wanted;
  state.wanted.replicas = std::exchange(state.wanted.next_replicas, {}).value_or(state.wanted.replicas);
  current->config = config;  // a copy onto equal values, so what instances refer to inside `command` stays in place
  current->config.replicas = state.wanted.replicas;
  state.upkeep_failures.clear();
  update();
}

std::vector<std::shared_ptr<Version>> Service::versions() const {
  std::vector<std::shared_ptr<Version>> all{current};
  if (candidate) all.push_back(candidate);
  all.insert(all.end(), outgoing.begin(), outgoing.end());
  return all;
}

Job Service::watch(Task<> operation) {
  const auto run = [](Condition& ended, Task<> task) -> Task<> {
    const Finally notify([&ended] { ended.notify_all(); });
    co_await task;
  };
  return Job(run(changed, std::move(operation)));
}

void Service::cancel_background() {
  upkeep = {};
  recoveries.clear();
  lost.clear();
}

bool same_program(const WorkerConfig& a, const WorkerConfig& b) {
  return a.engine == b.engine && a.command == b.command && a.device == b.device && a.user == b.user;
}

}  // namespace stoker
