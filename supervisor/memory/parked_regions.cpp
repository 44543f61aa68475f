#include "supervisor/memory/parked_regions.h"

#include <unistd.h>

#include <algorithm>
#include <ranges>

#include "base/finally.h"
#include "base/log.h"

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

std::vector<Extent> data_extents(int fd, uint64_t bytes) {
  std::vector<Extent> extents;
  for (off_t end = 0; std::cmp_less(end, bytes);) {
    const off_t first = ::lseek(fd, end, SEEK_DATA);
    if (first < 0 ? errno == ENXIO : std::cmp_greater_equal(first, bytes)) break;
    end = ::lseek(fd, first, SEEK_HOLE);
    if (end < 0) return {{0, bytes}};  // the file system cannot tell
    extents.push_back({static_cast<uint64_t>(first), std::min<uint64_t>(end, bytes) - first});
  }
  return extents;
}

std::vector<Span> reversed(std::vector<Span> spans) {
  for (Span& span : spans) std::swap(span.from, span.to);
  return spans;
}

Task<> ParkedRegions::save(std::string name, std::vector<Extent> extents, Duration timeout,
                           std::optional<uint64_t> cache_room) {
  if (!regions_.regions().contains(name)) co_return;
  RegionHandle region = duplicate(regions_.regions().at(name));
  if (!region.writable && entries_.contains(name)) co_return;

  // The old copy is taken out, so that one that was left half written is never used.
  Entry entry{
      {name, region.device, region.bytes, region.writable}, nullptr, pack(extents), false, cache_room.has_value()};
  if (auto old = entries_.extract(name)) entry.copy = std::move(old.mapped().copy);
  const uint64_t generation = regions_.generation();
  const uint64_t bytes = entry.saved_bytes();
  if (bytes > 0) {
    const std::shared_ptr<Copier> copier = store_.copiers().of(gpu_uuid());
    if (!entry.copy || entry.copy->ram_bytes() < bytes) {
      entry.copy.reset();
      const uint64_t most_bytes = std::max(bytes, cache_room.value_or(region.bytes));
      const uint64_t room = std::min({region.bytes, most_bytes, bytes + bytes / 4});  // a cache grows
      entry.copy = co_await store_.allocate(room);
      entry.copy->pin_for({gpu_uuid()});
    }
    entry.copy->begin_writing();
    co_await copier->copy(std::move(region), entry.copy->handle(), entry.spans, timeout);
    entry.copy->busy = false;
  }
  if (regions_.generation() == generation) entries_[name] = std::move(entry);
}

// The room of the last park is pinned already, so it is given up only for much more.
Task<uint64_t> ParkedRegions::room_for_cache(std::string name, uint64_t reserved) {
  const uint64_t spare = co_await store_.spare_bytes(reserved);
  const auto old = entries_.find(name);
  const uint64_t pinned = old != entries_.end() && old->second.copy ? old->second.copy->ram_bytes() : 0;
  co_return spare > pinned + pinned / 4 ? spare : pinned;
}

void ParkedRegions::set_caches_disposable(bool disposable) {
  for (const auto& [name, entry] : entries_) {
    if (entry.is_cache && entry.evicted && entry.copy) entry.copy->disposable = disposable;
  }
}

bool ParkedRegions::forget_discarded() {
  bool any = false;
  for (auto& [name, entry] : entries_) {
    if (!entry.evicted || entry.spans.empty() || (entry.copy && entry.copy->bytes() > 0)) continue;
    entry.spans.clear();
    any = true;
  }
  return any;
}

Task<> ParkedRegions::leave_ram() {
  std::vector<std::shared_ptr<HostCopy>> copies;
  for (const auto& [name, entry] : entries_) {
    if (entry.copy && entry.copy->ram_bytes() > 0) copies.push_back(entry.copy);
  }
  try {
    for (const std::shared_ptr<HostCopy>& copy : copies) co_await copy->leave_ram();
  } catch (const Error& error) {
    log_warning("keeping a parked region in RAM: {}", error.what());
  }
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
    if (entry.copy) entry.copy->pin_for({gpu_uuid()});
  }
}

uint64_t ParkedRegions::evicted_bytes() const {
  uint64_t bytes = 0;
  for (const auto& [name, entry] : entries_) bytes += entry.evicted ? entry.region.bytes : 0;
  return bytes;
}

}  // namespace stoker
