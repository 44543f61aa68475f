#include "supervisor/instance/devices.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "supervisor/policy/gpu_choice.h"

namespace stoker {
namespace {

size_t gpus_for(const WorkerConfig& worker) { return worker.command ? gpu_count(*worker.command) : 1; }

// How many GPUs go to the earlier workers that leave the choice open.
size_t turn_of(const std::string& worker, const Config& config) {
  size_t turn = 0;
  for (const WorkerConfig& other : config.workers) {
    if (other.name == worker) break;
    if (other.device == "auto") turn += gpus_for(other);
  }
  return turn;
}

// A driver that cannot tell what is free leaves the choice to the claims and the turn.
Task<std::vector<GpuOffer>> ask_for_offers(Driver& driver, std::vector<Gpu> gpus, bool has_a_choice) {
  std::vector<GpuOffer> offers;
  for (const Gpu& gpu : gpus) {
    offers.push_back({gpu, gpu.total_bytes});
    try {
      if (has_a_choice) offers.back().free_bytes = co_await driver.free_bytes(gpu.uuid);
    } catch (const Error&) {
      has_a_choice = false;
    }
  }
  co_return offers;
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

Task<Devices> find_devices(Driver& driver, const Config& config, std::vector<std::string> names) {
  Devices devices;
  for (const std::string& name : names) {
    const Place place = co_await find_place(driver, config, name);
    if (index_of(place, devices)) fail_input("{} is named twice", place.name());
    devices.push_back(place);
  }
  co_return devices;
}

Task<Devices> choose_devices(Driver& driver, const Config& config, const WorkerConfig& worker, bool prefer_gpu,
                             std::function<size_t(const Place&)> claims_on) {
  const size_t count = gpus_for(worker);
  Devices devices;
  if (worker.device != "auto") {
    devices.push_back(co_await find_place(driver, config, worker.device));
    if (!devices.front().gpu) co_return devices;
  }
  const std::vector<Gpu> gpus = co_await driver.gpus();
  if (worker.command && !worker.command->devices.empty()) {
    for (const int index : worker.command->devices) {
      if (index >= std::ssize(gpus)) fail_input("`devices` names GPU {}, but this host has {}", index, gpus.size());
      devices.push_back({gpus[index]});
    }
  } else if (!devices.empty()) {
    for (const Gpu& gpu : gpus) {
      if (devices.size() < count && devices.front().same_type({gpu}) && !index_of({gpu}, devices))
        devices.push_back({gpu});
    }
  } else if (!prefer_gpu || gpus.empty()) {
    co_return Devices(1);
  } else {
    std::vector<GpuOffer> offers = co_await ask_for_offers(driver, gpus, gpus.size() > count);
    for (GpuOffer& offer : offers) offer.claims = claims_on({offer.gpu});
    for (const Gpu& gpu : choose_gpus(offers, count, turn_of(worker.name, config))) devices.push_back({gpu});
  }
  if (devices.size() < count) {
    fail_input("it needs {} GPUs of one type, and this host has {}{}", count, gpus.size(),
               gpus.size() < count ? "" : " of several types");
  }
  co_return devices;
}

Task<std::optional<Devices>> replace_device(Devices devices, size_t index, Driver& driver, const Config& config,
                                            DeviceBudget& budget) {
  const Place place = devices.at(index);
  std::vector<Place> others;
  if (place.gpu) {
    for (const Gpu& gpu : driver.known_gpus()) others.push_back({gpu});
  } else {
    for (size_t i = 0; i < config.cpu_device_bytes.size(); ++i) others.push_back({.cpu = formatted("cpu:{}", i)});
  }
  std::erase_if(others, [&devices](const Place& other) { return index_of(other, devices).has_value(); });
  if (others.empty()) co_return std::nullopt;
  std::map<std::string, uint64_t> free;
  for (const Place& other : others) {
    const std::optional<uint64_t> bytes = co_await budget.free_bytes(other);
    free[other.key()] = bytes.value_or(0);
  }
  devices[index] = std::ranges::max(
      others, {}, [&](const Place& other) { return std::pair(other.same_type(place), free[other.key()]); });
  co_return devices;
}

Identity identity_of(const Devices& devices) {
  const std::optional<Gpu>& first = devices.front().gpu;
  if (!first) return {{"device", names_of(devices)}};
  std::vector<std::string> types;
  for (const Place& place : devices) types.push_back(place.gpu.value().name);
  const bool alike = std::ranges::count(types, first->name) == std::ssize(types);
  return {{"device", names_of(devices)},
          {"GPU", alike ? first->name : join(types, ", ")},
          {"driver", first->driver_version}};
}

GpuView view_of(const SnapshotInfo& snapshot) {
  GpuView view{{}, snapshot.visible_gpus, snapshot.hidden_gpus};
  for (const GpuShare& gpu : snapshot.gpus) view.own.push_back(gpu.uuid);
  if (view.own.empty()) view.own.push_back(snapshot.gpu_uuid);
  return view;
}

Identity identity_for(const SnapshotInfo& snapshot, const Devices& devices, const GpuInventory& host) {
  Identity identity = identity_of(devices);
  const bool on_gpu = devices.front().gpu.has_value();
  const auto device = snapshot.identity.find("device");
  if (device == snapshot.identity.end() || snapshot.gpu_uuid.empty() == on_gpu) return identity;
  if (on_gpu) {
    if (snapshot.visible_gpus.empty()) return identity;  // no remap can be made for it
    remap_to(devices, view_of(snapshot), host);
  }
  identity["device"] = device->second;
  return identity;
}

std::vector<GpuPair> remap_to(const Devices& devices, const GpuView& view, const GpuInventory& host) {
  std::vector<Gpu> targets;
  for (const Place& place : devices) targets.push_back(place.gpu.value());
  return plan_remap(view, host, targets);
}

}  // namespace stoker
