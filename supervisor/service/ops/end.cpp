// How instances, versions and whole workers end.

#include "base/json.h"
#include "supervisor/service/ops/ops.h"

namespace stoker {
namespace {

// The version is held because the instance refers to it.
Task<> end_replica(std::shared_ptr<Version> /*version*/, std::shared_ptr<Instance> replica, Instant deadline) {
  if (Clock::now() < deadline && replica->role == Instance::Role::kActive) co_await replica->withdraw(deadline);
  if (replica->alive()) co_await replica->end_gracefully();
}

bool has_leaving(const Version& version) { return std::ranges::any_of(version.instances.all(), &Instance::leaving); }

Task<> end_version(Service& service, std::shared_ptr<Version> version) {
  version->router().release_requests();
  version->memory().cancel();
  for (const auto& instance : version->instances.all()) {
    if (instance->in_place()) dismiss(service, version, instance, Clock::now());
  }
  while (has_leaving(*version)) co_await service.changed.wait();
  version->routes().reset();
  co_await version->instances.until_dead_are_gone();
}

Task<> replace_replica(Version& version) {
  Attempt attempt;
  Claim replica = co_await version.routes().bring_up(Instance::Role::kActive, attempt);
  if (replica->alive()) replica->enlist();
  replica.release();
}

// A command's replicas keep the requests that they have, so its router can let go of the others at once. The built-in
// engine's requests outlive their replica, which is therefore replaced, once, if it dies.
Task<> retire_after_requests(Service& service, std::shared_ptr<Version> version) {
  if (version->config.command) version->router().release_requests();
  const Instant deadline = after(service.surroundings.drain_timeout());
  std::optional<Job> replacing;
  while (version->requests > 0 && Clock::now() < deadline) {
    if (version->instances.serving() == 0 && !(replacing && replacing->running())) {
      if (replacing || version->config.command) break;
      replacing = service.watch(replace_replica(*version));
    }
    co_await service.changed.wait(deadline);
  }
  replacing.reset();
  co_await end_version(service, version);
  service.outgoing.remove(version);
  service.update();
}

}  // namespace

void dismiss(Service& service, const std::shared_ptr<Version>& version, const std::shared_ptr<Instance>& instance,
             Instant deadline) {
  if (instance->role != Instance::Role::kActive && instance->role != Instance::Role::kResting) return instance->kill();
  instance->set_state(Instance::State::kDraining);
  service.endings.spawn(
      end_replica(version, instance, std::min(deadline, after(service.surroundings.drain_timeout()))));
}

void retire(Service& service, const std::shared_ptr<Version>& version) {
  service.outgoing.push_back(version);
  service.endings.spawn(retire_after_requests(service, version));
}

Task<> until_replaced_are_gone(Service& service) {
  const Instances::List instances = service.current->instances.all();
  std::vector<std::weak_ptr<Version>> versions(service.outgoing.begin(), service.outgoing.end());
  const std::shared_ptr<Version> current = service.current;
  for (const auto& instance : instances) {
    while (instance->leaving()) co_await service.changed.wait();
  }
  for (const auto& version : versions) {
    while (std::ranges::count(service.outgoing, version.lock()) > 0) co_await service.changed.wait();
  }
  co_await current->instances.until_dead_are_gone();
}

Task<> clear(Service& service) {
  ServiceState& state = service.state;
  const std::shared_ptr<Version> version = service.current;
  // An engine that is being replaced may be slow to hand its requests over, but its death does so at once.
  for (const auto& instance : version->instances.all()) {
    if (instance->leaving() && !version->config.command) instance->kill();
  }
  const auto drained = [&] { return version->requests == 0 || (state.seen.serving() == 0 && !has_leaving(*version)); };
  co_await service.changed.until(drained, after(service.surroundings.drain_timeout()));
  co_await end_version(service, version);
  while (!service.outgoing.empty()) co_await service.changed.wait();
  const auto all_answered = [&service] { return service.gate.inside() == 0; };
  co_await service.changed.until(all_answered, after(std::chrono::seconds(1)));

  state.wanted.awake = false;
  if (state.phase != Phase::kStopping) co_return;
  if (state.history.last_recovery != "null")
    service.surroundings.record("stopped", LogLevel::kInfo, "stopped", Json::object());
  service.enter(Phase::kStopped);
}

}  // namespace stoker
