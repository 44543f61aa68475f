#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "supervisor/driver/driver.h"
#include "supervisor/memory/site.h"
#include "supervisor/policy/swap.h"

namespace stoker {

// Something was not started, resumed or moved because it would not fit. That says nothing against a snapshot.
class NoRoom : public Error {
 public:
  using Error::Error;
};

// A worker, as its neighbours see it.
class Tenant {
 public:
  virtual ~Tenant() = default;

  virtual const Site& site() const = 0;
  virtual Occupant occupancy() const = 0;
  // Parks it, or does nothing if it is no longer settled: the caller holds the turn, which what unsettled it may need.
  virtual Task<> make_way() = 0;
};

// Shares out the memory of the host's devices. What is free on a GPU is what the driver says, so other programs count.
// On a CPU device it is what the regions there leave of its budget in `cpu_devices`.
class Rooms {
 public:
  // While it is held, nobody else is given room on that device. Turns go in the order of asking.
  using Turn = std::shared_ptr<void>;

  struct Request {
    const Site* site = nullptr;  // of the one who asks
    Place place;
    uint64_t bytes = 0;
    bool best_effort = false;  // be content with what can be had
    // Told what is in the way, again and again. If it says no, NoRoom is thrown.
    std::function<bool(const std::string& holdup)> keep_waiting;
  };

  Rooms(const Config& config, Driver& driver, ParkStore& store) : config_(config), driver_(driver), store_(store) {}

  std::shared_ptr<Site> make_site(Place place = {});
  void enroll(std::weak_ptr<Tenant> tenant);
  // The GPUs have been counted again.
  void renumber(const std::vector<Gpu>& gpus);

  // Nothing unless it is a CPU device with a budget.
  std::optional<uint64_t> budget_left(const Place& place) const;
  // Nothing if the driver cannot tell.
  Task<std::optional<uint64_t>> free_bytes(Place place);

  // What is free there, and what parking others than `site`'s owner could free.
  Task<std::optional<uint64_t>> obtainable_bytes(Place place, const Site& site);
  // What the other workers on its device hold. Nothing while that of one is changing.
  std::optional<uint64_t> bytes_beside(const Site& site) const;

  Task<Turn> take_turn(Place place);
  // Parks other workers there until that much is free.
  Task<Turn> make_room(Request request);

 private:
  struct Neighbours {
    std::vector<std::shared_ptr<Tenant>> tenants;
    std::vector<Occupant> occupants;
  };

  Neighbours neighbours_of(const Request& request) const;

  const Config& config_;
  Driver& driver_;
  ParkStore& store_;
  std::vector<std::weak_ptr<Site>> sites_;
  std::vector<std::weak_ptr<Tenant>> tenants_;
  std::map<std::string, std::list<char>> queues_;  // by device; the first has the turn
  Condition turn_ended_;
  std::multiset<const Site*> asking_;  // for room
};

// The budget that `cpu_devices` gives a device, if any.
std::optional<uint64_t> budget_of(const Config& config, const Place& place);

}  // namespace stoker
