#include "supervisor/memory/device_budget.h"

#include <algorithm>

#include "base/finally.h"
#include "base/host_memory.h"
#include "base/units.h"

namespace stoker {
namespace {

using namespace std::chrono_literals;
using Verdict = SwapPlan::Verdict;

constexpr Duration kLook = 5ms;
constexpr Duration kSlowLook = 100ms;
constexpr Duration kFreeingPatience = 1s;  // the driver frees memory a little after its last descriptor has closed
constexpr Duration kPauseAfterFailure = 1s;
constexpr uint64_t kSlackInAGpu = 16;

// What processes hold of a GPU is an estimate, so a plan that falls a little short is tried all the same.
SwapPlan plan_on(const Place& place, bool best_effort, uint64_t missing, const std::vector<Occupant>& occupants) {
  SwapPlan plan = plan_swap(missing, occupants, Clock::now());
  if (plan.verdict != Verdict::kImpossible || plan.victims.empty()) return plan;
  uint64_t freed = 0;
  for (const size_t victim : plan.victims) freed += occupants[victim].bytes;
  const uint64_t slack = place.gpu ? place.gpu->total_bytes / kSlackInAGpu : 0;
  return best_effort || freed + slack >= missing ? plan_swap(freed, occupants, Clock::now()) : plan;
}

// Gives what stands in the way, or nothing if it is worth looking again.
Task<std::string> carry_out(Verdict verdict, std::set<std::shared_ptr<Tenant>> victims) {
  if (verdict == Verdict::kImpossible) co_return "pinned workers or other programs hold the rest";
  if (verdict != Verdict::kPark) co_return "the workers there are in use";
  std::list<Job> parking;
  for (const auto& victim : victims) parking.emplace_back(victim->make_way());
  try {
    for (Job& job : parking) co_await job.join();
  } catch (const Error& error) {
    co_return error.what();
  }
  co_return "";
}

Duration pause_after(Verdict verdict) {
  if (verdict == Verdict::kPark) return kPauseAfterFailure;
  return verdict == Verdict::kTooSoon ? kLook : kSlowLook;
}

}  // namespace

std::optional<uint64_t> budget_of(const Config& config, const Place& place) {
  for (size_t i = 0; i < config.cpu_device_bytes.size(); ++i) {
    if (place.name() == formatted("cpu:{}", i)) return config.cpu_device_bytes[i];
  }
  return std::nullopt;
}

std::shared_ptr<Placement> DeviceBudget::make_placement(Devices devices) {
  std::erase_if(placements_, [](const auto& other) { return other.expired(); });
  auto placement = std::make_shared<Placement>(store_);
  placement->devices = std::move(devices);
  placements_.push_back(placement);
  return placement;
}

void DeviceBudget::enroll(std::weak_ptr<Tenant> tenant) {
  std::erase_if(tenants_, [](const auto& other) { return other.expired(); });
  tenants_.push_back(std::move(tenant));
}

void DeviceBudget::renumber(const std::vector<Gpu>& gpus) {
  for (const auto& each : placements_) {
    if (each.expired()) continue;
    for (Place& place : each.lock()->devices) {
      if (const auto gpu = std::ranges::find(gpus, place.gpu_uuid(), &Gpu::uuid); gpu != gpus.end()) place.gpu = *gpu;
    }
  }
}

std::optional<uint64_t> DeviceBudget::budget_left(const Place& place) const {
  std::optional<uint64_t> left = budget_of(config_, place);
  for (const auto& each : placements_) {
    const std::shared_ptr<Placement> other = each.lock();
    if (left && other && other->place().key() == place.key()) *left -= std::min(*left, other->resident_bytes());
  }
  return left;
}

Task<std::optional<uint64_t>> DeviceBudget::free_bytes(Place place) {
  if (!place.gpu) co_return budget_left(place).value_or(available_host_bytes());
  try {
    co_return co_await driver_.free_bytes(place.gpu_uuid());
  } catch (const Error&) {
    co_return std::nullopt;
  }
}

Task<std::optional<uint64_t>> DeviceBudget::free_bytes_soon(Place place, uint64_t wanted) {
  const Instant deadline = after(kFreeingPatience);
  while (true) {
    const std::optional<uint64_t> free = co_await free_bytes(place);
    if (!free || *free >= wanted || Clock::now() > deadline) co_return free;
    co_await sleep_for(kLook);
  }
}

Task<> DeviceBudget::require_free(Place place, uint64_t bytes) {
  const std::optional<uint64_t> free = co_await free_bytes_soon(place, bytes);
  if (free && *free < bytes)
    throw NoRoom(formatted("it needs {}, and {} has {} free", format_bytes(bytes), place.name(), format_bytes(*free)));
}

Task<Reservation> DeviceBudget::reserve(Devices devices) {
  std::vector<std::pair<std::list<char>*, std::list<char>::iterator>> tickets;
  for (const Place& place : devices) {
    std::list<char>& queue = queues_[place.key()];
    tickets.emplace_back(&queue, queue.emplace(queue.end()));
  }
  const Reservation reservation(this, [this, tickets](void* /*same*/) {
    for (const auto& [queue, ticket] : tickets) queue->erase(ticket);
    reservation_ended_.notify_all();
  });
  const auto is_first = [](const auto& entry) { return entry.first->begin() == entry.second; };
  while (!std::ranges::all_of(tickets, is_first)) co_await reservation_ended_.wait();
  co_return reservation;
}

DeviceBudget::Neighbours DeviceBudget::neighbours_of(const Placement& asker, const Place& place) const {
  Neighbours found;
  for (const auto& each : tenants_) {
    const std::shared_ptr<Tenant> tenant = each.lock();
    if (!tenant || tenant->owns(asker)) continue;
    found.tenants.push_back(tenant);
    found.occupants.push_back(tenant->occupancy(place));
    // A worker that is itself waiting for room will not become idle before this request has been served.
    if (std::ranges::any_of(asking_, [&tenant](const Placement* other) { return tenant->owns(*other); }))
      found.occupants.back().pinned = true;
  }
  return found;
}

Task<std::optional<uint64_t>> DeviceBudget::obtainable_bytes(Place place, const Placement& asker) {
  std::optional<uint64_t> bytes = co_await free_bytes(place);
  for (const Occupant& other : neighbours_of(asker, place).occupants) {
    if (bytes && !other.pinned) *bytes += other.bytes;
  }
  co_return bytes;
}

std::optional<uint64_t> DeviceBudget::bytes_beside(const Placement& asker) const {
  uint64_t bytes = 0;
  for (const Place& place : asker.devices) {
    for (const Occupant& other : neighbours_of(asker, place).occupants) {
      if (other.bytes > 0 && !other.settled) return std::nullopt;
      bytes += other.bytes;
    }
  }
  return bytes;
}

size_t DeviceBudget::claims_on(const Place& place, const Placement& asker) const {
  const Neighbours neighbours = neighbours_of(asker, place);
  size_t claims = 0;
  for (size_t i = 0; i < neighbours.tenants.size(); ++i) {
    const bool has_its_memory = neighbours.occupants[i].bytes > 0 && neighbours.occupants[i].settled;
    claims += neighbours.tenants[i]->uses(place) && !has_its_memory ? 1 : 0;
  }
  return claims;
}

// Nothing if the request is content with what there is. A worker that is parked for one device leaves its others too.
std::optional<DeviceBudget::Plan> DeviceBudget::plan_for(const Request& request,
                                                         const std::vector<Shortage>& shortages) const {
  std::optional<Plan> whole;
  for (const Shortage& shortage : shortages) {
    const Place& place = request.devices[shortage.device];
    Neighbours neighbours = neighbours_of(*request.asker, place);
    uint64_t missing = request.bytes[shortage.device] - shortage.free;
    for (size_t i = 0; whole && i < neighbours.tenants.size(); ++i) {
      if (whole->victims.contains(neighbours.tenants[i]))
        missing -= std::min(missing, std::exchange(neighbours.occupants[i].bytes, 0));
    }
    const SwapPlan plan = plan_on(place, request.best_effort, missing, neighbours.occupants);
    const bool freed_nearly_enough = whole && place.gpu && missing <= place.gpu->total_bytes / kSlackInAGpu &&
                                     missing < request.bytes[shortage.device] - shortage.free;
    if (plan.verdict == Verdict::kImpossible && (request.best_effort || freed_nearly_enough)) continue;
    if (!whole) whole = Plan{plan.verdict, shortage};
    if (plan.verdict > whole->verdict) std::tie(whole->verdict, whole->worst) = std::pair(plan.verdict, shortage);
    for (const size_t victim : plan.victims) whole->victims.insert(neighbours.tenants[victim]);
  }
  return whole;
}

Task<Reservation> DeviceBudget::make_room(Request request) {
  const Place& first = request.devices.front();
  if (!first.gpu && !budget_of(config_, first)) co_return nullptr;  // parking there frees nothing
  const Finally done_asking([this, entry = asking_.insert(request.asker)] { asking_.erase(entry); });
  Reservation reservation;
  Instant freed_by;
  while (true) {
    if (!reservation) reservation = co_await reserve(request.devices);
    std::vector<Shortage> shortages;
    for (size_t device = 0; device < request.devices.size(); ++device) {
      const std::optional<uint64_t> free = co_await free_bytes(request.devices[device]);
      if (free && *free < request.bytes[device]) shortages.push_back({device, *free});
    }
    if (shortages.empty()) co_return reservation;
    if (Clock::now() < freed_by) {
      co_await sleep_for(kLook);
      continue;
    }

    const std::optional<Plan> plan = plan_for(request, shortages);
    if (!plan) co_return reservation;
    const std::string obstacle = co_await carry_out(plan->verdict, plan->victims);
    if (obstacle.empty()) {
      freed_by = after(first.gpu ? kFreeingPatience : Duration::zero());
      continue;
    }

    const std::string holdup =
        formatted("it needs {} on {}, which has {} free: {}", format_bytes(request.bytes[plan->worst.device]),
                  request.devices[plan->worst.device].name(), format_bytes(plan->worst.free), obstacle);
    if (!request.keep_waiting(holdup)) throw NoRoom(holdup);
    // Others may fit meanwhile, and what is being worked on may itself be waiting for the reservation.
    if (plan->verdict != Verdict::kTooSoon) reservation.reset();
    co_await sleep_for(pause_after(plan->verdict));
  }
}

}  // namespace stoker
