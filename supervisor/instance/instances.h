#pragma once

#include <memory>
#include <vector>

#include "supervisor/instance/instance.h"

namespace stoker {

// An operation's hold on an instance, which is killed unless the operation gets as far as release().
class Claim {
 public:
  Claim() = default;
  explicit Claim(std::shared_ptr<Instance> instance);
  Claim(Claim&&) noexcept = default;
  Claim& operator=(Claim&& other) noexcept {
    std::swap(instance_, other.instance_);
    return *this;
  }
  ~Claim();

  Instance* operator->() const { return instance_.get(); }
  Instance& operator*() const { return *instance_; }
  const std::shared_ptr<Instance>& shared() const { return instance_; }
  explicit operator bool() const { return instance_ != nullptr; }

  // Leaves the instance in place, in its role.
  void release();

 private:
  std::shared_ptr<Instance> instance_;
};

// The instances of one version of a worker, each until it has been reaped.
class Instances {
 public:
  using List = std::vector<std::shared_ptr<Instance>>;

  Claim add(std::shared_ptr<Instance> instance);
  const List& all() const { return all_; }
  List in_place(Instance::Role role) const;  // oldest first
  size_t serving() const { return in_place(Instance::Role::kActive).size(); }

  // Waits, for a bounded time, until those that have died have been reaped and their memory is free.
  Task<> until_dead_are_gone();
  void forget_gone();
  void clear();

  std::function<void(const std::shared_ptr<Instance>&)> on_change;  // must destroy nothing

 private:
  List all_;
};

// A process that is stuck in the driver may never be reaped.
inline constexpr Duration kReapingPatience = std::chrono::seconds(10);

}  // namespace stoker
