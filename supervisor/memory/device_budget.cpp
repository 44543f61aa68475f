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

// What processes hold of a GPU is an estimate, so a plan that falls a little short is tried all the same.
SwapPlan plan_for(const DeviceBudget::Request& request, uint64_t missing, const std::vector<Occupant>& occupants) {
  SwapPlan plan = plan_swap(missing, occupants, Clock::now());
  if (plan.verdict != Verdict::kImpossible || plan.victims.empty()) return plan;
  uint64_t freed = 0;
  for (const size_t victim : plan.victims) freed += occupants[victim].bytes;
  const uint64_t slack = request.place.gpu ? request.place.gpu->total_bytes / 16 : 0;
  return request.best_effort || freed + slack >= missing ? plan_swap(freed, occupants, Clock::now()) : plan;
}

// Gives what stands in the way, or nothing if it is worth looking again.
Task<std::string> carry_out(SwapPlan plan, std::vector<std::shared_ptr<Tenant>> tenants) {
  if (plan.verdict == Verdict::kImpossible) co_return "pinned workers or other programs hold the rest";
  if (plan.verdict != Verdict::kPark) co_return "the workers there are in use";
  std::list<Job> parking;
  for (const size_t victim : plan.victims) parking.emplace_back(tenants[victim]->make_way());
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

std::shared_ptr<Placement> DeviceBudget::make_placement(Place place) {
  std::erase_if(placements_, [](const auto& other) { return other.expired(); });
  auto placement = std::make_shared<Placement>(store_);
  placement->devices = {std::move(place)};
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

Task<Reservation> DeviceBudget::reserve(Place place) {
  std::list<char>& queue = queues_[place.key()];
  const auto ticket = queue.emplace(queue.end());
  const Reservation reservation(&*ticket, [this, &queue, ticket](void* /*same*/) {
    queue.erase(ticket);
    reservation_ended_.notify_all();
  });
  while (queue.begin() != ticket) co_await reservation_ended_.wait();
  co_return reservation;
}

DeviceBudget::Neighbours DeviceBudget::neighbours_of(const Request& request) const {
  Neighbours found;
  for (const auto& each : tenants_) {
    const std::shared_ptr<Tenant> tenant = each.lock();
    if (!tenant || tenant->owns(*request.asker)) continue;
    found.tenants.push_back(tenant);
    found.occupants.push_back(tenant->occupancy(request.place));
    // A worker that is itself waiting for room will not become idle before this request has been served.
    if (std::ranges::any_of(asking_, [&tenant](const Placement* asker) { return tenant->owns(*asker); }))
      found.occupants.back().pinned = true;
  }
  return found;
}

Task<std::optional<uint64_t>> DeviceBudget::obtainable_bytes(Place place, const Placement& asker) {
  std::optional<uint64_t> bytes = co_await free_bytes(place);
  for (const Occupant& other : neighbours_of({&asker, place}).occupants) {
    if (bytes && !other.pinned) *bytes += other.bytes;
  }
  co_return bytes;
}

std::optional<uint64_t> DeviceBudget::bytes_beside(const Placement& asker) const {
  uint64_t bytes = 0;
  for (const Occupant& other : neighbours_of({&asker, asker.place()}).occupants) {
    if (other.bytes > 0 && !other.settled) return std::nullopt;
    bytes += other.bytes;
  }
  return bytes;
}

Task<Reservation> DeviceBudget::make_room(Request request) {
  if (!request.place.gpu && !budget_of(config_, request.place)) co_return nullptr;  // parking there frees nothing
  const Finally done_asking([this, entry = asking_.insert(request.asker)] { asking_.erase(entry); });
  Reservation reservation;
  Instant freed_by;
  while (true) {
    if (!reservation) reservation = co_await reserve(request.place);
    const std::optional<uint64_t> free = co_await free_bytes(request.place);
    if (!free || *free >= request.bytes) co_return reservation;
    if (Clock::now() < freed_by) {
      co_await sleep_for(kLook);
      continue;
    }

    const Neighbours neighbours = neighbours_of(request);
    const SwapPlan plan = plan_for(request, request.bytes - *free, neighbours.occupants);
    if (plan.verdict == Verdict::kImpossible && request.best_effort) co_return reservation;
    const std::string obstacle = co_await carry_out(plan, neighbours.tenants);
    if (obstacle.empty()) {
      freed_by = after(request.place.gpu ? kFreeingPatience : Duration::zero());
      continue;
    }

    const std::string holdup = formatted("it needs {} on {}, which has {} free: {}", format_bytes(request.bytes),
                                         request.place.name(), format_bytes(*free), obstacle);
    if (!request.keep_waiting(holdup)) throw NoRoom(holdup);
    // Others may fit meanwhile, and what is being worked on may itself be waiting for the reservation.
    if (plan.verdict != Verdict::kTooSoon) reservation.reset();
    co_await sleep_for(pause_after(plan.verdict));
  }
}

}  // namespace stoker
