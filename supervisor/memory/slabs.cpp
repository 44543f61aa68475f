#include "supervisor/memory/slabs.h"

#include <unistd.h>

#include <algorithm>

#include "base/hash.h"

namespace stoker {
namespace {

using copier_call::SlabWork;

constexpr size_t kSlabsInACall = 250;  // a message carries at most 253 descriptors
// A recovery takes the slabs at once. After a scaling down or a rollout nothing does.
constexpr Duration kFreeSlabPatience = std::chrono::seconds(3);

// The answers of all the calls that it takes, as one.
Task<copier_call::Copied> work_on(Copier& copier, SlabWork::Kind kind, const Baseline& baseline,
                                  const std::vector<Slab>& slabs, Duration timeout, int start = -1) {
  copier_call::Copied all;
  size_t chunk = 0;
  for (size_t first = 0; first < slabs.size(); first += kSlabsInACall) {
    SlabWork work{.kind = kind, .secret = baseline.secret};
    for (size_t i = first; i < std::min(first + kSlabsInACall, slabs.size()); ++i)
      work.slabs.push_back(duplicate(slabs[i]));
    if (start >= 0) work.start = duplicate(start);
    if (kind != SlabWork::Kind::kHash) {
      const size_t end = chunk + total_bytes(work.slabs) / kChunkBytes;
      work.digests.assign(baseline.digests.begin() + chunk, baseline.digests.begin() + end);
      work.slots.assign(baseline.slots.begin() + chunk, baseline.slots.begin() + end);
      work.store = baseline.store->handle();
      chunk = end;
    }
    copier_call::Copied answer = co_await copier.work_on_slabs(std::move(work), timeout);
    if (answer.corrupt) fail_input("its baseline is corrupt: a chunk of it does not match its hash");
    std::ranges::copy(answer.digests, std::back_inserter(all.digests));
    std::ranges::move(answer.created_slabs, std::back_inserter(all.created_slabs));
    all.repaired_bytes += answer.repaired_bytes;
  }
  co_return all;
}

// If the wait fails, the pipe is closed with nothing in it.
Task<> signal_after(Task<> wait, UniqueFd pipe) {
  const UniqueFd closed_at_the_end = std::move(pipe);
  co_await wait;
  write_all(closed_at_the_end.get(), "\n", "a pipe");
}

}  // namespace

uint64_t total_bytes(const std::vector<Slab>& slabs) {
  uint64_t bytes = 0;
  for (const Slab& slab : slabs) bytes += slab.bytes;
  return bytes;
}

Task<std::shared_ptr<Baseline>> take_baseline(ParkStore& parking, Place place, const std::vector<Slab>& slabs,
                                              Duration timeout) {
  const std::shared_ptr<Copier> copier = parking.copiers().of(place.gpu_uuid());
  const auto baseline = std::make_shared<Baseline>();
  baseline->secret = random_u64();
  for (const Slab& slab : slabs) baseline->slabs.push_back({slab.process, slab.address, slab.bytes});
  copier_call::Copied hashed = co_await work_on(*copier, SlabWork::Kind::kHash, *baseline, slabs, timeout);
  baseline->digests = std::move(hashed.digests);
  baseline->slots = store_slots(baseline->digests, baseline->secret);

  Frame index;
  wire::Writer writer(index);
  writer.put(*baseline);
  writer.put(uint64_t{index.payload.size()});
  const uint64_t chunk_bytes = (std::ranges::max(baseline->slots) + 1) * kChunkBytes;
  baseline->store = co_await parking.allocate(chunk_bytes + index.payload.size());
  if (::pwrite(baseline->store->fd(), index.payload.data(), index.payload.size(), static_cast<off_t>(chunk_bytes)) !=
      std::ssize(index.payload))
    fail_errno("cannot write a baseline");
  baseline->store->pin_for(place.gpu_uuid());
  co_await work_on(*copier, SlabWork::Kind::kSave, *baseline, slabs, timeout);
  baseline->store->busy = false;
  co_return baseline;
}

std::shared_ptr<Baseline> read_baseline(int store) {
  constexpr uint64_t kMostIndexBytes = 64 * kMiB;
  const auto baseline = std::make_shared<Baseline>();
  try {
    uint64_t index_bytes = 0;
    const uint64_t index_end = std::max<uint64_t>(size_of(store), sizeof index_bytes) - sizeof index_bytes;
    read_exactly_at(store, std::as_writable_bytes(std::span(&index_bytes, 1)), index_end, "its last bytes");
    if (index_bytes > std::min(index_end, kMostIndexBytes)) fail("its index has an impossible length");
    Frame index{.payload = std::string(index_bytes, '\0')};
    read_exactly_at(store, std::as_writable_bytes(std::span(index.payload)), index_end - index_bytes, "its index");
    wire::Reader(index).get(*baseline);
    uint64_t left = baseline->slab_bytes();
    for (const Baseline::SlabRecord& slab : baseline->slabs) {
      if (slab.bytes > left || slab.bytes % kChunkBytes != 0) fail("its index names an impossible slab");
      left -= slab.bytes;
    }
    baseline->slots = store_slots(baseline->digests, baseline->secret);
    if (left != 0 || baseline->slots.empty() ||
        (std::ranges::max(baseline->slots) + 1) * kChunkBytes != index_end - index_bytes)
      fail("its index is not that of its chunks");
  } catch (const Error& error) {
    fail_input("its baseline is corrupt: {}", error.what());
  }
  return baseline;
}

Task<> keep_in_ram(ParkStore& parking, Place place, std::shared_ptr<Baseline> baseline, Duration timeout) {
  if (!parking.could_hold(baseline->store->bytes())) co_return;
  const std::shared_ptr<HostCopy> copy = co_await parking.allocate(baseline->store->bytes());
  const std::shared_ptr<Copier> copier = parking.copiers().of("");
  const std::vector<Span> all{{.bytes = copy->bytes()}};
  co_await copier->copy(baseline->store->handle(), copy->handle(), all, timeout);
  copy->busy = false;
  copy->pin_for(place.gpu_uuid());
  baseline->store = copy;
}

std::vector<Slab> match_slabs(const Baseline& baseline, std::vector<Slab>& used) {
  std::vector<Slab> slabs;
  slabs.reserve(baseline.slabs.size());
  for (const Baseline::SlabRecord& record : baseline.slabs)
    slabs.push_back({record.process, record.address, record.bytes});
  // A slab that was at the same address has most likely the right bytes already, so those are matched first.
  for (const bool same_address : {true, false}) {
    for (Slab& slab : slabs) {
      const auto fits = [&](const Slab& old) {
        return !slab.fd && old.fd && old.bytes == slab.bytes &&
               (!same_address || (old.address == slab.address && old.process == slab.process));
      };
      if (const auto found = std::ranges::find_if(used, fits); found != used.end()) slab.fd = std::move(found->fd);
    }
  }
  return slabs;
}

Task<Repair> repair_slabs(ParkStore& parking, Place place, std::shared_ptr<Baseline> baseline, std::vector<Slab> slabs,
                          Task<> unused, Duration timeout) {
  const std::shared_ptr<Copier> copier = parking.copiers().of(place.gpu_uuid());
  baseline->store->used = Clock::now();
  FdPair start = make_pipe();
  const Job starting(signal_after(std::move(unused), std::move(start.second)));
  copier_call::Copied done =
      co_await work_on(*copier, SlabWork::Kind::kRepair, *baseline, slabs, timeout, start.first.get());
  size_t created = 0;
  for (Slab& slab : slabs) {
    if (!slab.fd) slab.fd = std::move(done.created_slabs.at(created++));
  }
  Repair repair{std::move(slabs), done.repaired_bytes};
  co_return repair;
}

Task<> free_slabs(std::vector<Slab> slabs) {
  if (std::ranges::none_of(slabs, [](const Slab& slab) { return static_cast<bool>(slab.fd); })) co_return;
  Task<> closing = in_thread([owned = std::move(slabs)]() mutable { owned.clear(); });
  co_await closing;
}

void FreeSlabs::put(Set set) {
  if (set.slabs.empty()) return;
  sets_.push_back(std::move(set));
  expiring_ = Job(expire());
}

FreeSlabs::Set FreeSlabs::take() {
  if (sets_.empty()) return {};
  Set newest = std::move(sets_.back());
  sets_.pop_back();
  return newest;
}

Task<> FreeSlabs::free_all() {
  while (!sets_.empty()) {
    Task<> freeing = free_slabs(take().slabs);
    co_await freeing;
  }
}

Task<> FreeSlabs::expire() {
  co_await sleep_for(kFreeSlabPatience);
  co_await free_all();
}

uint64_t FreeSlabs::bytes() const {
  uint64_t all = 0;
  for (const Set& set : sets_) all += set.user.expired() ? total_bytes(set.slabs) : 0;
  return all;
}

}  // namespace stoker
