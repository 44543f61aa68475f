#include "supervisor/instance/serialization.h"

#include "supervisor/instance/process_instance.h"

namespace stoker {
namespace {

Json serialize(const RegionHandle& region, const KeepFd& keep) {
  Json saved{{"name", region.name}, {"device", region.device}, {"bytes", region.bytes}, {"writable", region.writable}};
  if (region.fd) saved["fd"] = keep(region.fd.get());
  return saved;
}

RegionHandle inherit_region(const Json& saved, const TakeFd& take) {
  return {saved.at("name"), saved.at("device"), saved.at("bytes"), saved.at("writable"),
          saved.contains("fd") ? take(saved["fd"]) : UniqueFd()};
}

Json serialize(const RegionStore& store, const KeepFd& keep) {
  Json saved = Json::array();
  for (const auto& [name, region] : store.regions()) saved.push_back(serialize(region, keep));
  return saved;
}

void inherit(RegionStore& store, const Json& saved, const TakeFd& take) {
  for (const Json& region : saved) store.put(inherit_region(region, take));
}

}  // namespace

Json serialize(const Host& host, const KeepFd& keep) {
  return {{"gpus", host.driver.known_gpus()},
          {"why_no_checkpoint", host.driver.why_no_checkpoint()},
          {"why_no_remap", host.driver.inventory().why_no_remap},
          {"hidden_gpus", host.driver.inventory().hidden},
          {"regions", serialize(host.shared_regions, keep)}};
}

void inherit(Host& host, const Json& saved, const TakeFd& take) {
  host.driver.inherit({saved.at("gpus"), saved.at("why_no_checkpoint"), saved.value("why_no_remap", ""),
                       saved.value("hidden_gpus", std::vector<std::string>())});
  inherit(host.shared_regions, saved.at("regions"), take);
}

Json serialize(const Placement& placement, const KeepFd& keep) {
  Json saved{{"regions", serialize(placement.regions, keep)}, {"parked", Json::array()}};
  for (const Place& place : placement.devices)
    saved["devices"].push_back(place.gpu ? Json(*place.gpu) : Json(place.cpu));
  for (const auto& [name, entry] : placement.parked.entries()) {
    Json parked{{"region", serialize(entry.region, keep)}, {"evicted", entry.evicted}, {"spans", entry.spans}};
    if (entry.copy && entry.copy->bytes() > 0)
      parked["copy"] = {{"fd", keep(entry.copy->fd())}, {"on_disk", entry.copy->on_disk()}};
    saved["parked"].push_back(std::move(parked));
  }
  return saved;
}

void inherit(Placement& placement, Host& host, const Json& saved, const TakeFd& take) {
  placement.devices.clear();
  for (const Json& each : saved.at("devices"))
    placement.devices.push_back(each.is_string() ? Place{.cpu = each} : Place{.gpu = each.get<Gpu>()});
  inherit(placement.regions, saved.at("regions"), take);
  for (const Json& parked : saved.at("parked")) {
    ParkedRegions::Entry entry{.region = inherit_region(parked.at("region"), take), .evicted = parked.at("evicted")};
    parked.at("spans").get_to(entry.spans);
    if (parked.contains("copy"))
      entry.copy = host.parking.adopt(take(parked["copy"].at("fd")), parked["copy"].at("on_disk"));
    placement.parked.inherit(std::move(entry));
  }
}

bool ProcessInstance::can_be_serialized() const { return in_place() && link_->between_frames(); }

Json ProcessInstance::serialize(const KeepFd& keep) const {
  Json saved{{"role", role},
             {"canary", expected_canary},
             {"gpus", gpus_.own},
             {"gpus_seen", gpus_.seen},
             {"gpus_hidden", gpus_.hidden},
             {"gpu_pids", gpu_pids_},
             {"checkpoint_bytes", checkpoint_bytes.each},
             {"regions", region_names_},
             {"library", library_},
             {"state", state()},
             {"sandbox", sandbox_->save(keep)},
             {"link", keep(link_->fd())},
             {"output", keep(output_->fd())}};
  if (baseline) saved["baseline"] = {keep(baseline->store->fd()), baseline->store->on_disk()};
  for (const Slab& slab : slabs_.held())
    saved["slabs"].push_back({slab.process, slab.address, slab.bytes, keep(slab.fd.get()), slab.device});
  if (lifeline_fd_) saved["lifeline"] = keep(lifeline_fd_.get());
  return saved;
}

void ProcessInstance::inherit(const Json& saved, const TakeFd& take) {
  expected_canary = saved.at("canary");
  gpus_ = {saved.at("gpus"), saved.at("gpus_seen"), saved.value("gpus_hidden", std::vector<std::string>())};
  saved.at("checkpoint_bytes").get_to(checkpoint_bytes.each);
  saved.at("gpu_pids").get_to(gpu_pids_);
  saved.at("regions").get_to(region_names_);
  library_ = saved.at("library");
  set_state(saved.at("state"));
  watch(Sandbox::inherit(saved.at("sandbox"), take), take(saved.at("link")), take(saved.at("output")));
  if (saved.contains("baseline")) inherit_baseline(saved["baseline"].at(0), saved["baseline"].at(1), take);
  for (const Json& slab : saved.value("slabs", Json::array()))
    slabs_.hold({slab.at(0), slab.at(1), slab.at(2), take(slab.at(3)), slab.at(4)});
  if (!suspended()) watch_slab_holders();
  if (saved.contains("lifeline")) hold_lifeline(take(saved["lifeline"]));
}

}  // namespace stoker
