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
#include "supervisor/memory/placement.h"
#include "supervisor/policy/swap.h"

namespace stoker {

// Something was not started, resumed or moved because it would not fit. That says nothing against a snapshot.
class NoRoom : public Error {
 public:
  using Error::Error;
};

// A worker, as the others on its device see it.
class Tenant {
 public:
  virtual ~Tenant() = default;

  virtual bool owns(const Placement& placement) const = 0;
  virtual bool uses(const Place& place) const = 0;
  virtual Occupant occupancy(const Place& place) const = 0;
  // Parks the worker. It does nothing if a command has begun meanwhile, which may need the caller's reservation.
  virtual Task<> make_way() = 0;
};

// While a reservation is held, no other worker is given room on its devices. Workers get it in the order of asking.
using Reservation = std::shared_ptr<void>;

// Shares out the memory of the host's devices. On a GPU the driver says what is free, so other programs count too.
// On a CPU device, the regions there are counted against its budget in `cpu_devices`.
class DeviceBudget {
 public:
  struct Request {
    const Placement* asker = nullptr;
    Devices devices;
    DeviceBytes bytes;
    bool best_effort = false;  // be content with what can be had
    // Called again and again with what is in the way. If it returns false, NoRoom is thrown.
    std::function<bool(const std::string& holdup)> keep_waiting;
  };

  DeviceBudget(const Config& config, Driver& driver, ParkStore& store)
      : config_(config), driver_(driver), store_(store) {}

  std::shared_ptr<Placement> make_placement(Devices devices = {Place()});
  void enroll(std::weak_ptr<Tenant> tenant);
  // Updates the GPUs' indexes in every placement, after one GPU has disappeared.
  void renumber(const std::vector<Gpu>& gpus);

  // Nothing unless the place is a CPU device with a budget.
  std::optional<uint64_t> budget_left(const Place& place) const;
  // Nothing if the driver cannot tell.
  Task<std::optional<uint64_t>> free_bytes(Place place);
  // The same, but if less than `wanted` is free, it waits a moment for memory that has just been released.
  Task<std::optional<uint64_t>> free_bytes_soon(Place place, uint64_t wanted);
  // Throws NoRoom if that much is known not to be free, even after that moment.
  Task<> require_free(Place place, uint64_t bytes);
  // What is free there, and what parking the other workers could free.
  Task<std::optional<uint64_t>> obtainable_bytes(Place place, const Placement& asker);
  // What the other workers on the same devices hold. Nothing while one of them is taking or freeing memory.
  std::optional<uint64_t> bytes_beside(const Placement& asker) const;
  // How many other workers were placed on the device, and hold none of its memory or are still taking it.
  size_t claims_on(const Place& place, const Placement& asker) const;

  // A worker takes its place in the queues of all its devices at once, so two never wait for each other.
  Task<Reservation> reserve(Devices devices);
  // Parks other workers until that much is free on each device. While one device cannot be given room, none is parked.
  Task<Reservation> make_room(Request request);

 private:
  struct Neighbours {
    std::vector<std::shared_ptr<Tenant>> tenants;
    std::vector<Occupant> occupants;
  };

  struct Shortage {
    size_t device = 0;
    uint64_t free = 0;
  };

  struct Plan {
    SwapPlan::Verdict verdict = SwapPlan::Verdict::kPark;
    Shortage worst;  // the one that the verdict is about
    std::set<std::shared_ptr<Tenant>> victims;
  };

  Neighbours neighbours_of(const Placement& asker, const Place& place) const;
  std::optional<Plan> plan_for(const Request& request, const std::vector<Shortage>& shortages) const;

  const Config& config_;
  Driver& driver_;
  ParkStore& store_;
  std::vector<std::weak_ptr<Placement>> placements_;
  std::vector<std::weak_ptr<Tenant>> tenants_;
  std::map<std::string, std::list<char>> queues_;  // by device; the first entry holds the reservation
  Condition reservation_ended_;
  std::multiset<const Placement*> asking_;  // those that are inside make_room()
};

// The budget that `cpu_devices` gives a device, if any.
std::optional<uint64_t> budget_of(const Config& config, const Place& place);

}  // namespace stoker
