// What `stoker status` and /metrics say of a Worker.

#include "base/json.h"
#include "supervisor/service/worker.h"

namespace stoker {
namespace {

std::string_view state_of(const Instance& instance) {
  if (instance.role == Instance::Role::kDonor) return "snapshotting";
  if (instance.in_place) return instance.suspended() ? "parked" : "ready";
  return instance.leaving ? "stopping" : "starting";
}

// The replicas come first.
Json describe_instances(const Crew& crew, const WorkerContext& context) {
  Json instances = Json::array();
  for (const std::string_view role : {"active", "standby"}) {
    for (const auto& instance : crew.all()) {
      if (!instance->alive() || instance->pid() == 0 || to_string(instance->role) != role) continue;
      instances.push_back({{"pid", instance->pid()},
                           {"role", role},
                           {"state", state_of(*instance)},
                           {"device", instance->suspended() ? context.device() : instance->site().place.name()}});
    }
  }
  return instances;
}

Json describe_regions(const WorkerContext& context) {
  Json regions = Json::array();
  for (const auto& [name, region] : context.site->regions.regions()) {
    // A program numbers the GPUs in its own way, with the worker's first.
    const bool own = context.place().holds(region) &&
                     (!context.config.command || region.device == "cpu" || region.device == "cuda:0");
    regions.push_back({{"name", name},
                       {"device", own ? context.device() : region.device},
                       {"bytes", region.bytes},
                       {"writable", region.writable}});
  }
  return regions;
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

}  // namespace

// What one spare, or the snapshot, takes while it waits. Null where that has not been measured.
Json Worker::cost_of(Route route) const {
  const auto if_known = [](uint64_t bytes) { return bytes == 0 ? Json() : Json(bytes); };
  const Json image = if_known(launcher_.snapshot_bytes());
  const Json gpu = context_.gpu() ? if_known(runtime_->instance_gpu_bytes()) : Json(0);
  Json cost{{"gpu_bytes", 0}, {"ram_bytes", 0}, {"disk_bytes", 0}};
  if (route == Route::kSnapshot) cost["disk_bytes"] = image;
  if (route == Route::kStandby) cost["gpu_bytes"] = gpu;
  if (route == Route::kStandby || route == Route::kParked) {
    const auto spares = crew_.in_place(route == Route::kStandby ? Instance::Role::kStandby : Instance::Role::kParked);
    cost["ram_bytes"] = spares.empty() ? Json() : if_known(spares.front()->resting_bytes);
  }
  return cost;
}

Json Worker::describe(Route route) const {
  const std::map<Route, Chore> chores{
      {Route::kStandby, Chore::kStandby}, {Route::kParked, Chore::kParked}, {Route::kSnapshot, Chore::kSnapshot}};
  std::string why = launcher_.why_unavailable(route);
  if (!why.empty() && chores.contains(route) && setbacks_.contains(chores.at(route))) {
    why = setbacks_.at(chores.at(route)).last;
  }
  Json entry{{"route", to_string(route)},
             {"available", why.empty()},
             {"reason", why.empty() ? Json() : Json(why)},
             {"best_ms", launcher_.times().contains(route) ? Json(to_ms(launcher_.times().at(route))) : Json()},
             {"recoveries", recoveries_.contains(route) ? recoveries_.at(route) : 0},
             {"phase_ms", Json::object()},
             {"cost", cost_of(route)}};
  if (recovery_time_.contains(route)) {
    for (const auto& [phase, time] : recovery_time_.at(route)) entry["phase_ms"][phase] = to_ms(time);
  }
  return entry;
}

Json Worker::status() const {
  Json status{{"name", config().name},
              {"state", to_string(state_)},
              {"device", context_.device()},
              {"replicas", config().replicas},
              {"instances", describe_instances(crew_, context_)},
              {"last_recovery", last_recovery_ ? *last_recovery_ : Json()},
              {"failure", state_ == WorkerState::kReady || last_failure_.empty() ? Json() : Json(last_failure_)},
              {"snapshot", launcher_.snapshot_id().empty() ? Json() : Json(launcher_.snapshot_id())},
              {"identity", launcher_.is_prepared() ? Json(runtime_->identity()) : Json()},
              {"routes", Json::array()},
              {"regions", describe_regions(context_)},
              {"requests", {{"running", gate_.inside()}, {"waiting", gate_.waiting()}}},
              {"deaths", crew_.deaths()},
              {"pinned", config().pinned},
              {"last_park", last_park_ ? *last_park_ : Json()},
              {"parked_regions", describe_copies(site().parked)}};
  for (const auto& [kind, count] : moves_) status[kind] = count;
  for (const Route route : launcher_.order()) status["routes"].push_back(describe(route));
  runtime_->describe(status);
  return status;
}

}  // namespace stoker
