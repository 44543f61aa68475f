#include "supervisor/memory/parked_regions.h"

#include <algorithm>
#include <list>
#include <set>

#include "base/finally.h"
#include "supervisor/async/job.h"

namespace stoker {

std::vector<Span> pack(const std::vector<Extent>& extents) {
  std::vector<Span> spans;
  uint64_t packed = 0;
  for (const Extent& extent : extents) {
    if (spans.empty() || spans.back().from + spans.back().bytes != extent.offset)
      spans.push_back({extent.offset, packed});
    spans.back().bytes += extent.bytes;
    packed += extent.bytes;
  }
  return spans;
}

std::vector<Span> reversed(std::vector<Span> spans) {
  for (Span& span : spans) std::swap(span.from, span.to);
  return spans;
}

Task<> ParkedRegions::save(std::string name, std::vector<Extent> extents, Duration timeout) {
  if (!regions_.regions().contains(name)) co_return;
  RegionHandle region = duplicate(regions_.regions().at(name));
  if (!region.writable && entries_.contains(name)) co_return;

  // The old copy is taken out, so that one that was left half written is never used.
  Entry entry{{name, region.device, region.bytes, region.writable}, nullptr, pack(extents)};
  if (auto old = entries_.extract(name)) entry.copy = std::move(old.mapped().copy);
  const uint64_t generation = regions_.generation();
  const uint64_t bytes = entry.saved_bytes();
  if (bytes > 0) {
    const std::shared_ptr<Copier> copier = store_.copiers().of(place_.gpu_uuid());
    if (!entry.copy || entry.copy->ram_bytes() < bytes) {
      entry.copy.reset();
      entry.copy = co_await store_.allocate(std::min(region.bytes, bytes + bytes / 4));  // a cache grows
      entry.copy->pin_for(place_.gpu_uuid());
    }
    entry.copy->begin_writing();
    co_await copier->copy(std::move(region), entry.copy->handle(), entry.spans, timeout);
    entry.copy->busy = false;
  }
  if (regions_.generation() == generation) entries_[name] = std::move(entry);
}

void ParkedRegions::evict() {
  for (auto& [name, entry] : entries_) {
    entry.evicted = true;
    if (entry.copy) entry.copy->used = Clock::now();
    regions_.drop_for_now(name);
  }
}

// The largest copy starts first, and the other regions are allocated while it runs: 100 GB of them take about 0.15 s.
Task<> ParkedRegions::restore(Duration timeout, std::function<void()> on_allocated) {
  const Return common{regions_.generation(), Clock::now(), timeout};
  last_load_ = {};
  std::vector<std::string> names;
  for (const auto& [name, entry] : entries_) {
    if (entry.evicted) names.push_back(name);
  }
  std::ranges::sort(names, std::greater(), [this](const std::string& name) { return entries_.at(name).saved_bytes(); });

  const std::shared_ptr<Copier> copier = store_.copiers().of(place_.gpu_uuid());  // so that one process does all
  std::set<std::string> allocated;
  Condition changed;
  std::list<Job> returns;
  for (const std::string& name : names) {
    returns.emplace_back(bring_back(name, common, [&allocated, &changed, name] {
      allocated.insert(name);
      changed.notify_all();
    }));
    while (!allocated.contains(name)) co_await changed.wait();
  }
  on_allocated();

  std::optional<Error> failure;
  for (Job& each : returns) {
    try {
      co_await each.join();
    } catch (const Error& error) {
      failure = error;
    }
  }
  if (failure) throw Error(*failure);
}

Task<> ParkedRegions::bring_back(std::string name, Return common, std::function<void()> on_allocated) {
  const Finally at_the_latest(on_allocated);
  if (regions_.generation() != common.generation) co_return;  // the entries have gone
  const std::shared_ptr<Copier> copier = store_.copiers().of(place_.gpu_uuid());
  Entry& entry = entries_.at(name);
  RegionHandle from{.device = "cpu"};
  if (!entry.spans.empty()) from = entry.copy->handle();
  RegionHandle region = duplicate(entry.region);
  region.fd =
      co_await copier->copy(std::move(from), duplicate(region), reversed(entry.spans), common.timeout, on_allocated);
  if (regions_.generation() != common.generation) co_return;

  regions_.put(std::move(region));
  entry.evicted = false;
  last_load_ = {last_load_.bytes + entry.saved_bytes(), Clock::now() - common.began};
  if (!entry.copy) co_return;
  entry.copy->used = Clock::now();
  entry.copy->disposable = entry.region.writable;
}

void ParkedRegions::inherit(Entry entry) {
  const std::string name = entry.region.name;
  if (entry.evicted) regions_.drop_for_now(name);
  if (entry.copy) entry.copy->disposable = entry.region.writable && !entry.evicted;
  entries_[name] = std::move(entry);
}

void ParkedRegions::pin() {
  for (const auto& [name, entry] : entries_) {
    if (entry.copy) entry.copy->pin_for(place_.gpu_uuid());
  }
}

uint64_t ParkedRegions::evicted_bytes() const {
  uint64_t bytes = 0;
  for (const auto& [name, entry] : entries_) bytes += entry.evicted ? entry.region.bytes : 0;
  return bytes;
}

}  // namespace stoker
