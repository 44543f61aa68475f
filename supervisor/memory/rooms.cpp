#include "supervisor/memory/rooms.h"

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
SwapPlan plan_for(const Rooms::Request& request, uint64_t missing, const std::vector<Occupant>& occupants) {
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

std::shared_ptr<Site> Rooms::make_site(Place place) {
  std::erase_if(sites_, [](const auto& site) { return site.expired(); });
  auto site = std::make_shared<Site>(store_, std::move(place));
  sites_.push_back(site);
  return site;
}

void Rooms::enroll(std::weak_ptr<Tenant> tenant) {
  std::erase_if(tenants_, [&tenant](const auto& other) { return other.expired() || other.lock() == tenant.lock(); });
  tenants_.push_back(std::move(tenant));
}

void Rooms::renumber(const std::vector<Gpu>& gpus) {
  for (const auto& each : sites_) {
    const std::shared_ptr<Site> site = each.lock();
    const auto gpu = std::ranges::find(gpus, site ? site->place.gpu_uuid() : "", &Gpu::uuid);
    if (gpu != gpus.end()) site->place.gpu = *gpu;
  }
}

std::optional<uint64_t> Rooms::budget_left(const Place& place) const {
  std::optional<uint64_t> left = budget_of(config_, place);
  for (const auto& each : sites_) {
    const std::shared_ptr<Site> site = each.lock();
    if (left && site && site->place.key() == place.key()) *left -= std::min(*left, site->resident_bytes());
  }
  return left;
}

Task<std::optional<uint64_t>> Rooms::free_bytes(Place place) {
  if (!place.gpu) co_return budget_left(place).value_or(available_host_bytes());
  try {
    co_return co_await driver_.free_bytes(place.gpu_uuid());
  } catch (const Error&) {
    co_return std::nullopt;
  }
}

Task<Rooms::Turn> Rooms::take_turn(Place place) {
  std::list<char>& queue = queues_[place.key()];
  const auto ticket = queue.emplace(queue.end());
  const Turn turn(&*ticket, [this, &queue, ticket](void* /*same*/) {
    queue.erase(ticket);
    turn_ended_.notify_all();
  });
  while (queue.begin() != ticket) co_await turn_ended_.wait();
  co_return turn;
}

Rooms::Neighbours Rooms::neighbours_of(const Request& request) const {
  Neighbours found;
  for (const auto& each : tenants_) {
    const std::shared_ptr<Tenant> tenant = each.lock();
    if (!tenant || &tenant->site() == request.site || tenant->site().place.key() != request.place.key()) continue;
    found.tenants.push_back(tenant);
    found.occupants.push_back(tenant->occupancy());
    // One that is waiting for room itself will not settle first.
    if (asking_.contains(&tenant->site())) found.occupants.back().pinned = true;
  }
  return found;
}

Task<std::optional<uint64_t>> Rooms::obtainable_bytes(Place place, const Site& site) {
  std::optional<uint64_t> bytes = co_await free_bytes(place);
  for (const Occupant& other : neighbours_of({&site, place}).occupants) {
    if (bytes && !other.pinned) *bytes += other.bytes;
  }
  co_return bytes;
}

std::optional<uint64_t> Rooms::bytes_beside(const Site& site) const {
  uint64_t bytes = 0;
  for (const Occupant& other : neighbours_of({&site, site.place}).occupants) {
    if (other.bytes > 0 && !other.settled) return std::nullopt;
    bytes += other.bytes;
  }
  return bytes;
}

Task<Rooms::Turn> Rooms::make_room(Request request) {
  if (!request.place.gpu && !budget_of(config_, request.place)) co_return nullptr;  // parking there frees nothing
  const Finally done_asking([this, entry = asking_.insert(request.site)] { asking_.erase(entry); });
  Turn turn;
  Instant freed_by;
  while (true) {
    if (!turn) turn = co_await take_turn(request.place);
    const std::optional<uint64_t> free = co_await free_bytes(request.place);
    if (!free || *free >= request.bytes) co_return turn;
    if (Clock::now() < freed_by) {
      co_await sleep_for(kLook);
      continue;
    }

    const Neighbours neighbours = neighbours_of(request);
    const SwapPlan plan = plan_for(request, request.bytes - *free, neighbours.occupants);
    if (plan.verdict == Verdict::kImpossible && request.best_effort) co_return turn;
    const std::string obstacle = co_await carry_out(plan, neighbours.tenants);
    if (obstacle.empty()) {
      freed_by = after(request.place.gpu ? kFreeingPatience : Duration::zero());
      continue;
    }

    const std::string holdup = formatted("it needs {} on {}, which has {} free: {}", format_bytes(request.bytes),
                                         request.place.name(), format_bytes(*free), obstacle);
    if (!request.keep_waiting(holdup)) throw NoRoom(holdup);
    // Others may fit meanwhile, and what is being worked on may itself be waiting for a turn.
    if (plan.verdict != Verdict::kTooSoon) turn.reset();
    co_await sleep_for(pause_after(plan.verdict));
  }
}

}  // namespace stoker
