#include "supervisor/policy/remap.h"

#include <algorithm>

#include "base/error.h"

namespace stoker {
namespace {

bool has(const std::vector<std::string>& uuids, const std::string& uuid) { return std::ranges::count(uuids, uuid) > 0; }

// A target that was not the process's own takes the place of a GPU that the process leaves.
std::string successor_of(std::string gpu, const std::vector<std::string>& own,
                         const std::vector<std::string>& targets) {
  if (has(own, gpu)) return targets[std::ranges::find(own, gpu) - own.begin()];
  while (has(targets, gpu)) gpu = own[std::ranges::find(targets, gpu) - targets.begin()];
  return gpu;
}

}  // namespace

GpuView view_on(const GpuInventory& host, std::vector<std::string> own, std::vector<std::string> seen) {
  GpuView view{std::move(own), std::move(seen), host.hidden};
  for (const Gpu& gpu : host.gpus) {
    if (!has(view.seen, gpu.uuid)) view.hidden.push_back(gpu.uuid);
  }
  return view;
}

std::vector<GpuPair> plan_remap(const GpuView& view, const GpuInventory& host, const std::vector<Gpu>& targets) {
  if (view.own.size() != targets.size()) fail("it used {} GPUs, and now has {}", view.own.size(), targets.size());
  std::vector<std::string> wanted;
  wanted.reserve(targets.size());
  for (const Gpu& target : targets) wanted.push_back(target.uuid);
  std::vector<std::string> here;  // those of the target's type first, and the hidden ones last
  for (const bool same_type : {true, false}) {
    for (const Gpu& gpu : host.gpus) {
      if ((gpu.name == targets.front().name) == same_type) here.push_back(gpu.uuid);
    }
  }
  here.insert(here.end(), host.hidden.begin(), host.hidden.end());
  const auto is_here = [&here](const std::string& uuid) { return has(here, uuid); };
  if (view.own == wanted && std::ranges::all_of(view.seen, is_here)) return {};

  if (!host.why_no_remap.empty()) throw Error(host.why_no_remap);
  for (size_t i = 0; i < targets.size(); ++i) {
    if (is_here(view.own[i]) && !has(view.seen, wanted[i]))
      fail("its processes cannot see cuda:{}, so the driver cannot move them there", targets[i].index);
  }
  std::vector<std::string> exposed = view.seen;
  exposed.insert(exposed.end(), view.hidden.begin(), view.hidden.end());
  if (exposed.size() > here.size()) {
    fail("its host had {} GPUs, and the driver needs as many to restore it; this host has {}", exposed.size(),
         here.size());
  }

  // Those that are not here get those that are left over.
  std::vector<GpuPair> pairs;
  for (const std::string& from : exposed) {
    const std::string to = successor_of(from, view.own, wanted);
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
  std::ranges::for_each(view.own, follow);
  std::ranges::for_each(view.seen, follow);
  std::ranges::for_each(view.hidden, follow);
  return view;
}

}  // namespace stoker
