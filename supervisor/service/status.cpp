// What `stoker status` and /metrics say of a Worker.

#include "base/json.h"
#include "supervisor/process/procfs.h"
#include "supervisor/service/worker.h"

namespace stoker {
namespace {

std::string_view state_of(const Instance& instance, bool on_its_way_out) {
  if (instance.role == Instance::Role::kDonor) return "snapshotting";
  if (instance.leaving() || on_its_way_out) return "stopping";
  if (!instance.in_place()) return "starting";
  return instance.suspended() ? "parked" : "ready";
}

// The replicas come first.
Json describe_instances(const Service& service) {
  const bool making_way = service.state.phase == Phase::kDraining && service.state.activity == Activity::kRollingOut;
  Json instances = Json::array();
  for (const std::string_view role : {"active", "standby"}) {
    for (const auto& version : service.versions()) {
      const bool on_its_way_out = version == service.current ? making_way : version != service.candidate;
      for (const auto& each : version->instances.all()) {
        if (!each->alive() || each->pid() == 0 || to_string(each->role) != role) continue;
        const std::string device =
            each->suspended() ? version->device() : names_of(processes_of(*each).placement().devices);
        instances.push_back(
            {{"pid", each->pid()}, {"role", role}, {"state", state_of(*each, on_its_way_out)}, {"device", device}});
      }
    }
  }
  return instances;
}

Json describe_regions(const WorkerContext& context) {
  Json regions = Json::array();
  for (const auto& [name, region] : context.placement->regions.regions()) {
    // A program numbers the GPUs in its own way, with the worker's first.
    const bool own = context.place().holds(region) &&
                     (!context.config.command || region.device == "cpu" || region.device == "cuda:0");
    regions.push_back({{"name", name},
                       {"device", own ? context.place().name() : region.device},
                       {"bytes", region.bytes},
                       {"writable", region.writable}});
  }
  return regions;
}

Json describe_baseline(const Baseline* baseline) {
  if (baseline == nullptr) return nullptr;
  return {{"bytes", baseline->store->bytes()}, {"in", baseline->store->on_disk() ? "disk" : "memory"}};
}

Json describe_copies(const ParkedRegions& parked) {
  Json copies = Json::array();
  for (const auto& [name, entry] : parked.entries()) {
    if (!entry.copy || entry.copy->bytes() == 0) continue;
    copies.push_back(
        {{"name", name}, {"bytes", entry.copy->bytes()}, {"in", entry.copy->on_disk() ? "disk" : "memory"}});
  }
  return copies;
}

// What one spare, or the snapshot, takes while it waits. Null where that has not been measured.
Json cost_of(Route route, const HostedVersion& version) {
  const auto if_known = [](uint64_t bytes) { return bytes == 0 ? Json() : Json(bytes); };
  uint64_t measured = 0;
  for (size_t device = 0; version.config.command && device < version.context.devices().size(); ++device)
    measured += version.program->footprint_on(device).instance;
  Json cost{{"gpu_bytes", 0}, {"ram_bytes", 0}, {"disk_bytes", 0}};
  if (route == Route::kSnapshot) cost["disk_bytes"] = if_known(version.launcher.snapshot_bytes());
  if (route == Route::kStandby && version.context.gpu())
    cost["gpu_bytes"] = if_known(measured - std::min(measured, version.context.slab_bytes.total()));
  if (route == Route::kStandby || route == Route::kParked) {
    const auto spares =
        version.instances.in_place(route == Route::kStandby ? Instance::Role::kStandby : Instance::Role::kParked);
    cost["ram_bytes"] = spares.empty() ? Json() : if_known(anonymous_bytes(processes_of(*spares.front()).pids()));
  }
  return cost;
}

Json describe_route(Route route, const HostedVersion& version, const ServiceState& state) {
  const std::map<Route, Upkeep> made_by{{Route::kStandby, Upkeep::kStandby},
                                        {Route::kParked, Upkeep::kParkedSpare},
                                        {Route::kSnapshot, Upkeep::kSnapshot}};
  std::string why = version.launcher.why_unavailable(route);
  if (!why.empty() && version.launcher.why_impossible(route).empty() && made_by.contains(route) &&
      state.upkeep_failures.contains(made_by.at(route)))
    why = state.upkeep_failures.at(made_by.at(route)).last;
  const RouteTimes& times = version.launcher.times();
  const History& history = state.history;
  const bool unwanted = (route == Route::kStandby && version.config.standby == 0) ||
                        (route == Route::kParked && version.config.parked == 0);
  Json entry{{"route", to_string(route)},
             {"configured", !unwanted},
             {"available", why.empty()},
             {"reason", why.empty() ? Json() : Json(why)},
             {"best_ms", times.contains(route) ? Json(to_ms(times.at(route))) : Json()},
             {"recoveries", history.recoveries.contains(route) ? history.recoveries.at(route) : 0},
             {"phase_ms", Json::object()},
             {"cost", cost_of(route, version)}};
  if (history.recovery_time.contains(route)) {
    for (const auto& [phase, time] : history.recovery_time.at(route)) entry["phase_ms"][phase] = to_ms(time);
  }
  return entry;
}

}  // namespace

Json Worker::status() {
  constexpr std::array kActivities{"", "rolling_out", "migrating", "parking", "snapshotting"};
  const ServiceState& known = observe();
  const HostedVersion& version = current();
  const bool whole = state() == WorkerState::kReady && known.failures.beside_others == 0;
  Json status{{"name", config().name},
              {"state", to_string(state())},
              {"activity",
               known.activity == Activity::kNone ? Json() : Json(kActivities.at(static_cast<size_t>(known.activity)))},
              {"device", version.device()},
              {"replicas", known.wanted.replicas},
              {"instances", describe_instances(service_)},
              {"last_recovery", Json::parse(known.history.last_recovery)},
              {"failure", whole || known.failures.last.empty() ? Json() : Json(known.failures.last)},
              {"snapshot", version.launcher.snapshot_id().empty() ? Json() : Json(version.launcher.snapshot_id())},
              {"identity", version.launcher.is_prepared() ? Json(version.program->identity()) : Json()},
              {"changed", version.launcher.last_change().empty() ? Json() : Json(version.launcher.last_change())},
              {"routes", Json::array()},
              {"baseline", describe_baseline(version.launcher.baseline())},
              {"regions", describe_regions(version.context)},
              {"requests", {{"running", known.seen.inside}, {"waiting", known.seen.waiting}}},
              {"pinned", config().pinned},
              {"last_park", Json::parse(known.history.last_park)},
              {"parked_regions", describe_copies(placement().parked)}};
  for (const auto& [kind, count] : known.history.counts) status[kind] = count;
  for (const Route route : version.launcher.order()) status["routes"].push_back(describe_route(route, version, known));
  version.program->describe(status);
  version.request_router->describe(status);
  return status;
}

}  // namespace stoker
