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

// The calls for one device's slabs, which its copier gets one after the other.
struct DeviceWork {
  std::string name;  // empty if the worker has no other device
  std::shared_ptr<Copier> copier;
  std::vector<SlabWork> calls;
  std::vector<copier_call::Copied> answers;
  std::function<void()> on_mapped;
};

std::vector<DeviceWork> divide(Copiers& copiers, const Devices& devices, SlabWork::Kind kind, const Baseline& baseline,
                               const std::vector<Slab>& slabs, int start) {
  std::vector<DeviceWork> parts;
  size_t chunk = 0;
  for (size_t i = 0; i < slabs.size(); ++i) {
    if (slabs[i].device >= devices.size()) fail_input("its baseline is corrupt: it names a GPU that it never had");
    const Place& place = devices[slabs[i].device];
    if (i == 0 || slabs[i].device != slabs[i - 1].device)
      parts.push_back({devices.size() > 1 ? place.name() : "", copiers.of(place.gpu_uuid())});
    std::vector<SlabWork>& calls = parts.back().calls;
    if (calls.empty() || calls.back().slabs.size() == kSlabsInACall) {
      calls.push_back({.kind = kind, .secret = baseline.secret});
      if (start >= 0) calls.back().start = duplicate(start);
      if (kind != SlabWork::Kind::kHash) calls.back().store = baseline.store->handle();
    }
    SlabWork& call = calls.back();
    call.slabs.push_back(duplicate(slabs[i]));
    if (kind == SlabWork::Kind::kHash) continue;
    const size_t end = chunk + slabs[i].bytes / kChunkBytes;
    call.digests.insert(call.digests.end(), baseline.digests.begin() + chunk, baseline.digests.begin() + end);
    call.slots.insert(call.slots.end(), baseline.slots.begin() + chunk, baseline.slots.begin() + end);
    chunk = end;
  }
  return parts;
}

Task<> carry_out(DeviceWork& work, Duration timeout, std::optional<Error>& failure) {
  try {
    for (SlabWork& call : work.calls) {
      work.answers.push_back(co_await work.copier->work_on_slabs(std::move(call), timeout, work.on_mapped));
      if (work.answers.back().corrupt) fail_input("its baseline is corrupt: a chunk of it does not match its hash");
    }
  } catch (const Error& error) {
    if (!failure)
      failure = Error(work.name.empty() ? error.what() : formatted("on {}: {}", work.name, error.what()), error.kind());
  }
}

// The devices work at once. Gives the answers of all the calls that it takes, as one.
Task<copier_call::Copied> work_on(std::vector<DeviceWork> parts, Duration timeout) {
  std::optional<Error> failure;
  std::list<Job> others;
  for (size_t i = 1; i < parts.size(); ++i) others.emplace_back(carry_out(parts[i], timeout, failure));
  if (!parts.empty()) co_await carry_out(parts.front(), timeout, failure);
  for (Job& job : others) co_await job.join();
  if (failure) throw Error(*failure);
  copier_call::Copied all;
  for (DeviceWork& part : parts) {
    for (copier_call::Copied& answer : part.answers) {
      std::ranges::copy(answer.digests, std::back_inserter(all.digests));
      std::ranges::move(answer.created_slabs, std::back_inserter(all.created_slabs));
      all.repaired_bytes += answer.repaired_bytes;
    }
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

DeviceBytes bytes_of(const std::vector<Slab>& slabs) {
  DeviceBytes bytes;
  for (const Slab& slab : slabs) bytes.add(slab.device, slab.bytes);
  return bytes;
}

DeviceBytes Baseline::slab_bytes() const {
  DeviceBytes bytes;
  for (const SlabRecord& slab : slabs) bytes.add(slab.device, slab.bytes);
  return bytes;
}

Task<std::shared_ptr<Baseline>> take_baseline(ParkStore& parking, Devices devices, const std::vector<Slab>& slabs,
                                              std::vector<Loan> loans, Duration timeout) {
  std::vector<std::shared_ptr<Copier>> held;  // or each step would start them anew
  for (const Place& place : devices) held.push_back(parking.copiers().of(place.gpu_uuid()));
  const auto baseline = std::make_shared<Baseline>();
  baseline->secret = random_u64();
  baseline->loans = std::move(loans);
  for (const Slab& slab : slabs) baseline->slabs.push_back({slab.process, slab.address, slab.bytes, slab.device});
  copier_call::Copied hashed =
      co_await work_on(divide(parking.copiers(), devices, SlabWork::Kind::kHash, *baseline, slabs, -1), timeout);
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
  baseline->store->pin_for(uuids_of(devices));
  co_await work_on(divide(parking.copiers(), devices, SlabWork::Kind::kSave, *baseline, slabs, -1), timeout);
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
    uint64_t left = baseline->digests.size() * kChunkBytes;
    for (const Baseline::SlabRecord& slab : baseline->slabs) {
      if (slab.bytes > left || slab.bytes % kChunkBytes != 0 || slab.device > UINT8_MAX)
        fail("its index names an impossible slab");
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

Task<> keep_in_ram(ParkStore& parking, Devices devices, std::shared_ptr<Baseline> baseline, Duration timeout) {
  if (!parking.could_hold(baseline->store->bytes())) co_return;
  const std::shared_ptr<HostCopy> copy = co_await parking.allocate(baseline->store->bytes());
  const std::shared_ptr<Copier> copier = parking.copiers().of("");
  const std::vector<Span> all{{.bytes = copy->bytes()}};
  co_await copier->copy(baseline->store->handle(), copy->handle(), all, timeout);
  copy->busy = false;
  copy->pin_for(uuids_of(devices));
  // Pinning takes seconds, and a repair is better served by the file until then. An empty copy waits for it.
  const std::vector<Span> nothing(1);
  for (const Place& place : devices) {
    const std::shared_ptr<Copier> pinner = parking.copiers().of(place.gpu_uuid());
    co_await pinner->copy(copy->handle(), copy->handle(), nothing, timeout);
  }
  baseline->store = copy;
}

std::vector<Slab> match_slabs(const Baseline& baseline, std::vector<Slab>& used) {
  std::vector<Slab> slabs;
  slabs.reserve(baseline.slabs.size());
  for (const Baseline::SlabRecord& record : baseline.slabs)
    slabs.push_back({record.process, record.address, record.bytes, {}, record.device});
  // A slab that was at the same address has most likely the right bytes already, so those are matched first.
  for (const bool same_address : {true, false}) {
    for (Slab& slab : slabs) {
      const auto fits = [&](const Slab& old) {
        return !slab.fd && old.fd && old.bytes == slab.bytes && old.device == slab.device &&
               (!same_address || (old.address == slab.address && old.process == slab.process));
      };
      if (const auto found = std::ranges::find_if(used, fits); found != used.end()) slab.fd = std::move(found->fd);
    }
  }
  return slabs;
}

Task<Repair> repair_slabs(ParkStore& parking, Devices devices, std::shared_ptr<Baseline> baseline,
                          std::vector<Slab> slabs, Task<> unused, std::function<void()> on_mapped, Duration timeout) {
  baseline->store->used = Clock::now();
  FdPair start = make_pipe();
  const Job starting(signal_after(std::move(unused), std::move(start.second)));
  std::vector<DeviceWork> parts =
      divide(parking.copiers(), devices, SlabWork::Kind::kRepair, *baseline, slabs, start.first.get());
  parts.back().on_mapped = std::move(on_mapped);
  copier_call::Copied done = co_await work_on(std::move(parts), timeout);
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

uint64_t FreeSlabs::bytes(size_t device) const {
  uint64_t all = 0;
  for (const Set& set : sets_) all += set.user.expired() ? bytes_of(set.slabs)[device] : 0;
  return all;
}

}  // namespace stoker
