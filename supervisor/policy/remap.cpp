#include "supervisor/policy/remap.h"

#include <algorithm>

#include "base/error.h"

namespace stoker {
namespace {

bool has(const std::vector<std::string>& uuids, const std::string& uuid) { return std::ranges::count(uuids, uuid) > 0; }

}  // namespace

GpuView view_on(const GpuInventory& host, std::string own, std::vector<std::string> seen) {
  GpuView view{std::move(own), std::move(seen), host.hidden};
  for (const Gpu& gpu : host.gpus) {
    if (!has(view.seen, gpu.uuid)) view.hidden.push_back(gpu.uuid);
  }
  return view;
}

std::vector<GpuPair> plan_remap(const GpuView& view, const GpuInventory& host, const Gpu& target) {
  std::vector<std::string> here;  // those of the target's type first, and the hidden ones last
  for (const bool same_type : {true, false}) {
    for (const Gpu& gpu : host.gpus) {
      if ((gpu.name == target.name) == same_type) here.push_back(gpu.uuid);
    }
  }
  here.insert(here.end(), host.hidden.begin(), host.hidden.end());
  const auto is_here = [&here](const std::string& uuid) { return has(here, uuid); };
  if (view.own == target.uuid && std::ranges::all_of(view.seen, is_here)) return {};

  if (!host.why_no_remap.empty()) throw Error(host.why_no_remap);
  if (is_here(view.own) && !has(view.seen, target.uuid)) {
    fail("its processes cannot see cuda:{}, so the driver cannot move them there", target.index);
  }
  std::vector<std::string> exposed = view.seen;
  exposed.insert(exposed.end(), view.hidden.begin(), view.hidden.end());
  if (exposed.size() > here.size()) {
    fail("its host had {} GPUs, and the driver needs as many to restore it; this host has {}", exposed.size(),
         here.size());
  }

  // The target changes places with the process's own GPU. Those that are not here get those that are left over.
  std::vector<GpuPair> pairs;
  for (const std::string& from : exposed) {
    const std::string& to = from == view.own ? target.uuid : from == target.uuid ? view.own : from;
    pairs.push_back({from, std::erase(here, to) > 0 ? to : ""});
  }
  auto left_over = here.begin();
  for (GpuPair& pair : pairs) {
    if (pair.to.empty()) pair.to = *left_over++;
  }
  return pairs;
}

GpuView remapped(GpuView view, const std::vector<GpuPair>& pairs) {
  const auto follow = [&pairs](std::string& uuid) {
    const auto pair = std::ranges::find(pairs, uuid, &GpuPair::from);
    if (pair != pairs.end()) uuid = pair->to;
  };
  follow(view.own);
  std::ranges::for_each(view.seen, follow);
  std::ranges::for_each(view.hidden, follow);
  return view;
}

}  // namespace stoker
