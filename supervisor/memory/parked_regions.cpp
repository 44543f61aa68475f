#include "supervisor/memory/parked_regions.h"

#include <algorithm>
#include <ranges>

#include "base/finally.h"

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
    const std::shared_ptr<Copier> copier = store_.copiers().of(gpu_uuid());
    if (!entry.copy || entry.copy->ram_bytes() < bytes) {
      entry.copy.reset();
      entry.copy = co_await store_.allocate(std::min(region.bytes, bytes + bytes / 4));  // a cache grows
      entry.copy->pin_for(gpu_uuid());
    }
    entry.copy->begin_writing();
    co_await copier->copy(std::move(region), entry.copy->handle(), entry.spans, timeout);
    entry.copy->busy = false;
  }
  if (regions_.generation() == generation) entries_[name] = std::move(entry);
}

std::vector<std::string> ParkedRegions::largest_copy_first() const {
  const auto keys = std::views::keys(entries_);
  std::vector<std::string> names(keys.begin(), keys.end());
  std::ranges::sort(names, std::greater(), [this](const std::string& name) { return entries_.at(name).saved_bytes(); });
  return names;
}

// The driver zeroes memory in the order that it was freed, so a wake finds room for its first region soonest if that
// one went first.
Task<> ParkedRegions::evict() {
  const auto dropped = std::make_shared<std::vector<UniqueFd>>();
  for (const std::string& name : largest_copy_first()) {
    Entry& entry = entries_.at(name);
    entry.evicted = true;
    if (entry.copy) entry.copy->used = Clock::now();
    dropped->push_back(regions_.drop_for_now(name));
  }
  // Closing them frees the memory, which takes 60 ms for a whole H200.
  const std::function<void()> close = [dropped] {
    for (UniqueFd& fd : *dropped) fd = {};
  };
  try {
    co_await in_thread(close);
  } catch (const Error&) {
    close();  // no thread could be started
  }
  store_.copiers().of(gpu_uuid())->note_freed(evicted_bytes());
}

// One at a time: an allocation may have to wait for the driver to zero what a park has freed, and would hold up the
// process's restore meanwhile. By the end of the largest copy, both are usually over.
Task<> ParkedRegions::restore(Duration timeout, std::function<void()> on_allocated) {
  const Finally at_the_latest(on_allocated);
  const uint64_t generation = regions_.generation();
  const Instant began = Clock::now();
  const std::shared_ptr<Copier> copier = store_.copiers().of(gpu_uuid());
  last_load_ = {};
  for (const std::string& name : largest_copy_first()) {
    Entry& entry = entries_.at(name);
    if (!entry.evicted) continue;
    RegionHandle from{.device = "cpu"};
    if (!entry.spans.empty()) from = entry.copy->handle();
    RegionHandle region = duplicate(entry.region);
    region.fd = co_await copier->copy(std::move(from), duplicate(region), reversed(entry.spans), timeout, on_allocated);
    if (regions_.generation() != generation) co_return;  // the entries have gone

    regions_.put(std::move(region));
    entry.evicted = false;
    last_load_ = {last_load_.bytes + entry.saved_bytes(), Clock::now() - began};
    if (!entry.copy) continue;
    entry.copy->used = Clock::now();
    entry.copy->disposable = entry.region.writable;
  }
}

void ParkedRegions::inherit(Entry entry) {
  const std::string name = entry.region.name;
  if (entry.evicted) regions_.drop_for_now(name);
  if (entry.copy) entry.copy->disposable = entry.region.writable && !entry.evicted;
  entries_[name] = std::move(entry);
}

void ParkedRegions::pin() {
  for (const auto& [name, entry] : entries_) {
    if (entry.copy) entry.copy->pin_for(gpu_uuid());
  }
}

uint64_t ParkedRegions::evicted_bytes() const {
  uint64_t bytes = 0;
  for (const auto& [name, entry] : entries_) bytes += entry.evicted ? entry.region.bytes : 0;
  return bytes;
}

}  // namespace stoker
