#include "supervisor/instance/instances.h"

namespace stoker {

void Instance::set_state(State next) {
  if (next == state_ || (state_ >= State::kEnding && next < state_)) return;
  state_ = next;
  if (on_change) on_change();
  changed_.notify_all();
}

Task<bool> Instance::until(State state, Instant deadline) {
  return changed_.until([this, state] { return state_ >= state; }, deadline);
}

std::string Instance::describe_death() const {
  if (pid_ == 0) return death_.cause;
  if (!death_.cause.empty()) return formatted("pid {}: {}", pid_, death_.cause);
  return formatted("pid {} {}", pid_, death_.status ? death_.status->describe() : "died");
}

std::string_view to_string(Instance::Role role) {
  if (role == Instance::Role::kLoader) return "loader";
  return role == Instance::Role::kActive || role == Instance::Role::kResting ? "active" : "standby";
}

Claim::Claim(std::shared_ptr<Instance> instance) : instance_(std::move(instance)) {
  instance_->set_state(instance_->suspended() ? Instance::State::kSuspended : Instance::State::kStarting);
}

Claim::~Claim() {
  if (instance_) instance_->kill();
}

void Claim::release() {
  const std::shared_ptr<Instance> instance = std::exchange(instance_, nullptr);
  instance->set_state(instance->suspended() ? Instance::State::kParked : Instance::State::kReady);
}

Claim Instances::add(std::shared_ptr<Instance> instance) {
  instance->on_change = [this, weak = std::weak_ptr(instance)] { on_change(weak.lock()); };
  all_.push_back(instance);
  return Claim(std::move(instance));
}

Instances::List Instances::in_place(Instance::Role role) const {
  List found;
  for (const auto& instance : all_) {
    if (instance->in_place() && instance->role == role) found.push_back(instance);
  }
  return found;
}

Task<> Instances::until_dead_are_gone() {
  const List present = all_;
  for (const auto& each : present) {
    if (!each->alive()) co_await each->until(Instance::State::kGone, each->death().noticed + kReapingPatience);
  }
}

void Instances::forget_gone() {
  std::erase_if(all_, [](const auto& instance) { return instance->state() == Instance::State::kGone; });
}

void Instances::clear() {
  for (const auto& instance : std::exchange(all_, {})) instance->on_change = nullptr;
}

}  // namespace stoker
