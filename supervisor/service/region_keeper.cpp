#include "supervisor/service/region_keeper.h"

#include <algorithm>

#include "base/finally.h"
#include "base/hash.h"
#include "base/json.h"
#include "supervisor/memory/region_mover.h"
#include "supervisor/snapshot/stamps.h"

namespace stoker {
namespace {

// On a GPU the chunks' hashes tell, which spares copying a cache that has hardly been used.
Task<std::vector<Extent>> nonzero_extents(Copier& copier, RegionHandle region, Duration timeout) {
  const uint64_t bytes = region.bytes;
  if (region.device == "cpu") {
    Task<std::vector<Extent>> looking =
        in_thread([fd = std::move(region.fd), bytes] { return data_extents(fd.get(), bytes); });
    co_return co_await looking;
  }
  const uint64_t secret = random_u64();
  copier_call::SlabWork work{.secret = secret};
  work.slabs.push_back({.bytes = round_up(bytes, kChunkBytes), .fd = std::move(region.fd)});
  const copier_call::Copied hashed = co_await copier.work_on_slabs(std::move(work), timeout);
  const std::vector<int64_t> slots = store_slots(hashed.digests, secret);
  std::vector<Extent> extents;
  for (uint64_t offset = 0; offset < bytes; offset += kChunkBytes) {
    if (slots.at(offset / kChunkBytes) >= 0) extents.push_back({offset, std::min(kChunkBytes, bytes - offset)});
  }
  co_return extents;
}

}  // namespace

Task<RegionKeeper::Capture> RegionKeeper::capture(ProcessInstance& instance, Inputs& inputs) {
  try {
    if (context_.config.command && instance.alive()) co_return co_await try_capture(instance, inputs);
  } catch (const Error& error) {
    report(error);
  }
  co_return Capture();
}

Task<RegionKeeper::Capture> RegionKeeper::try_capture(ProcessInstance& instance, Inputs& inputs) {
  std::map<std::string, RegionHandle> regions = instance.take_own_regions();
  std::set<Stamps> sources;
  for (const std::string& name : instance.region_names()) {
    if (regions.contains(name)) continue;
    const RegionStore& store = context_.host.store_for(name, *context_.placement);
    if (sources_.contains(name)) {
      sources.insert(sources_.at(name));
      regions[name] = duplicate(store.regions().at(name));
    } else if (&store != &context_.host.shared_regions) {  // a shared one is saved by the worker that fills it
      fail("its region {} was filled by an earlier process, from files that are not known", name);
    }
  }
  Task<std::vector<FileStamp>> comparing = in_thread([sources, files = inputs.files]() mutable {
    for (const Stamps& stamps : sources) {
      for (const FileStamp& file : *stamps) {
        if (const std::string how = how_changed(file); !how.empty())
          fail("{} {} since they were filled", file.path, how);
        files.push_back(file);
      }
    }
    return std::move(files);
  });
  inputs.files = co_await comparing;

  Capture capture;
  for (auto& [name, region] : regions) {
    if (region.device != "cpu" && region.device != "cuda:0")
      fail("its region {} is on another GPU than its first", name);
    if (region.writable) {
      co_await copy_to_host(std::move(region), capture);
    } else {
      capture.read_only.push_back(std::move(region));
    }
  }
  co_return capture;
}

Task<> RegionKeeper::copy_to_host(RegionHandle region, Capture& capture) {
  const bool on_host = region.device == "cpu";
  const std::string gpu = on_host ? "" : context_.place().gpu_uuid();
  const std::shared_ptr<Copier> copier = context_.host.parking.copiers().of(gpu);
  const std::vector<Extent> extents =
      co_await nonzero_extents(*copier, duplicate(region), context_.config.driver_timeout);
  std::vector<Span> spans = pack(extents);
  if (on_host && !region.writable) {
    for (Span& span : spans) span.to = span.from;  // it is read where it is
  } else if (spans.empty()) {
    region.fd.reset();
  } else {
    const std::shared_ptr<HostCopy> copy =
        co_await context_.host.parking.allocate(spans.back().to + spans.back().bytes);
    capture.copies.push_back(copy);
    copy->pin_for({gpu});
    co_await copier->copy(duplicate(region), copy->handle(), spans, context_.config.driver_timeout);
    region.fd = duplicate(copy->fd());
  }
  capture.images.push_back({std::move(region), std::move(spans)});
}

void RegionKeeper::save(const Snapshot& snapshot, Capture capture) {
  if (capture.images.empty() && capture.read_only.empty()) return;
  for (const RegionHandle& region : capture.read_only) sources_[region.name] = snapshot.manifest.files;
  writing_.spawn(write(snapshot, std::move(capture)));
}

Task<> RegionKeeper::write(Snapshot snapshot, Capture capture) {
  try {
    {
      ++copying_;
      const Finally done([this, &capture] {
        capture.read_only.clear();
        --copying_;
        copied_.notify_all();
      });
      for (RegionHandle& region : capture.read_only) co_await copy_to_host(std::move(region), capture);
    }
    Task<> writing = in_thread([store = context_.host.snapshots, snapshot, images = std::move(capture.images)] {
      save_regions(store, snapshot, images);
    });
    co_await writing;
  } catch (const Error& error) {
    report(error);
  }
}

void RegionKeeper::report(const Error& error) const {
  context_.host.events.record(
      context_.config.name, "regions_not_saved", LogLevel::kWarning,
      formatted("cannot save the regions with the snapshot, so a new supervisor will start cold: {}", error.what()));
}

Task<> RegionKeeper::load(Snapshot snapshot, Phases& phases) {
  const std::shared_ptr<Placement> placement = context_.placement;
  const uint64_t generation = placement->regions.generation();
  const auto is_missing = [&](const auto& region) {
    return region.name != kBaselineRegion &&
           !context_.host.store_for(region.name, *placement).has_or_awaits(region.name);
  };
  if (!context_.config.command || std::ranges::none_of(snapshot.manifest.info.regions, is_missing)) co_return;
  Task<std::vector<RegionHandle>> opening = in_thread([snapshot] { return open_saved_regions(snapshot); });
  std::vector<RegionHandle> files = co_await opening;
  const Stamps inputs = snapshot.manifest.files;
  const Place host;
  for (RegionHandle& file : files) {
    if (!is_missing(file)) continue;
    // It takes its turn as a process would, since another worker may be filling a shared region just now.
    RegionStore& store = context_.host.store_for(file.name, *placement);
    const Finally let_others_write([&store, &file] { store.abandon(&file); });
    const RegionHandle granted = co_await store.acquire(file.name, &file);
    if (granted.fd) continue;

    const Place place = placement->place().holds(file) ? placement->place() : host;
    const std::string device = std::exchange(file.device, "cpu");
    if (place.gpu || context_.host.budget.budget_left(place))
      co_await context_.host.budget.require_free(place, file.bytes);
    RegionMover mover(context_.host.parking, host, place, context_.config.driver_timeout);
    RegionHandle region = co_await mover.clone(duplicate(file));
    if (placement->regions.generation() != generation) break;
    region.device = device;
    if (!region.writable) sources_[region.name] = inputs;
    loaded_ = true;
    store.commit(std::move(region), &file);
  }
  if (std::ranges::any_of(snapshot.manifest.info.regions, is_missing)) fail("its regions were dropped meanwhile");
  phases.end("load_regions");
}

void RegionKeeper::reset() {
  sources_.clear();
  loaded_ = false;
  writing_ = {};
}

RegionsAtHand::RegionsAtHand(const WorkerContext& context)
    : has_loader_(!context.config.command), names_(context.placement->regions.names()) {
  names_.merge(context.host.shared_regions.names());
  names_.insert(kBaselineRegion);  // which is the SnapshotKeeper's concern
}

std::string RegionsAtHand::why_not_enough(const Snapshot& snapshot) const {
  for (const RegionSize& region : snapshot.manifest.info.regions) {
    if (!has_loader_ && !names_.contains(region.name) &&
        std::ranges::count(snapshot.saved_regions, region.name, &SavedRegion::name) == 0)
      return formatted("lacks its region {}, which only a cold start can fill", region.name);
  }
  return "";
}

}  // namespace stoker
