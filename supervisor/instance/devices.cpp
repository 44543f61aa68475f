#include "supervisor/instance/devices.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "supervisor/policy/remap.h"

namespace stoker {
namespace {

// Workers that leave the choice open take the GPUs in turn, so each gets the same one at every start.
size_t turn_of(const std::string& worker, const Config& config) {
  size_t turn = 0;
  for (const WorkerConfig& other : config.workers) {
    if (other.name == worker) break;
    if (other.device == "auto") ++turn;
  }
  return turn;
}

}  // namespace

Task<Place> find_place(Driver& driver, const Config& config, std::string device) {
  Place place;
  if (device.starts_with("cpu")) {
    place.cpu = device;
    if (device == "cpu" || config.cpu_device_bytes.empty() || budget_of(config, place)) co_return place;
    fail_input("there is no device {}: `cpu_devices` lists {}", device, config.cpu_device_bytes.size());
  }
  const std::vector<Gpu> gpus = co_await driver.gpus();
  std::vector<std::string> names;
  for (const Gpu& gpu : gpus) {
    place.gpu = gpu;
    if (device == place.name() || to_lower(device) == to_lower(gpu.uuid)) co_return place;
    names.push_back(place.name());
  }
  fail_input("there is no device {}: {}", device,
             gpus.empty() ? driver.why_no_gpus() : "this host has " + join(names, ", "));
}

Task<Place> choose_place(Driver& driver, const Config& config, const std::string& worker, std::string device,
                         bool prefer_gpu) {
  if (device != "auto") co_return co_await find_place(driver, config, device);
  const std::vector<Gpu> gpus = co_await driver.gpus();
  Place place;
  if (prefer_gpu && !gpus.empty()) place.gpu = gpus[turn_of(worker, config) % gpus.size()];
  co_return place;
}

Task<std::vector<Place>> alternatives_to(Place place, Driver& driver, const Config& config, DeviceBudget& budget) {
  std::vector<Place> others;
  if (place.gpu) {
    for (const Gpu& gpu : driver.known_gpus()) others.push_back({gpu});
  } else {
    for (size_t i = 0; i < config.cpu_device_bytes.size(); ++i) others.push_back({.cpu = formatted("cpu:{}", i)});
  }
  std::erase_if(others, [&place](const Place& other) { return other.key() == place.key(); });
  std::map<std::string, uint64_t> free;
  for (const Place& other : others) {
    const std::optional<uint64_t> bytes = co_await budget.free_bytes(other);
    free[other.key()] = bytes.value_or(0);
  }
  std::ranges::stable_sort(others, std::greater(),
                           [&](const Place& other) { return std::pair(other.same_type(place), free[other.key()]); });
  co_return others;
}

Identity identity_of(const Place& place) {
  if (!place.gpu) return {{"device", place.name()}};
  return {{"device", place.name()}, {"GPU", place.gpu->name}, {"driver", place.gpu->driver_version}};
}

Identity identity_for(const SnapshotInfo& snapshot, const Place& place, const GpuInventory& host) {
  Identity identity = identity_of(place);
  const auto device = snapshot.identity.find("device");
  if (device == snapshot.identity.end() || snapshot.gpu_uuid.empty() == place.gpu.has_value()) return identity;
  if (place.gpu) {
    if (snapshot.visible_gpus.empty()) return identity;  // no remap can be made for it
    plan_remap({snapshot.gpu_uuid, snapshot.visible_gpus, snapshot.hidden_gpus}, host, *place.gpu);
  }
  identity["device"] = device->second;
  return identity;
}

}  // namespace stoker
