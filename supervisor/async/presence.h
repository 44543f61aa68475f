#pragma once

#include <functional>
#include <list>
#include <utility>

namespace stoker {

class Presence;

// How much a request weighs on its worker. It must outlive its presences.
class Demand {
 public:
  Demand() = default;
  Demand(Demand&&) = delete;

  // An idle request, such as a quiet WebSocket, is counted nowhere, so nothing waits for it to end.
  void set_idle(bool idle);

  bool polling = false;  // it neither wakes a worker nor keeps one awake

 private:
  friend class Presence;

  bool idle_ = false;
  std::list<Presence*> presences_;
};

// Counts a request in one place for as long as this object lives, except while the request is idle.
class Presence {
 public:
  // `count` is given 1 and -1 in turn, beginning now.
  Presence(Demand& demand, std::function<void(int step)> count) : demand_(demand), count_(std::move(count)) {
    demand_.presences_.push_back(this);
    if (!demand_.idle_) count_(1);
  }
  Presence(Presence&&) = delete;
  ~Presence() {
    demand_.presences_.remove(this);
    if (!demand_.idle_) count_(-1);
  }

 private:
  friend class Demand;

  Demand& demand_;
  std::function<void(int step)> count_;
};

inline void Demand::set_idle(bool idle) {
  if (idle == std::exchange(idle_, idle)) return;
  for (const Presence* presence : presences_) presence->count_(idle ? -1 : 1);
}

}  // namespace stoker
