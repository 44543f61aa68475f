#include "supervisor/driver/slab_work.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>

namespace stoker {

using copier_call::SlabWork;

MappedSlabs::MappedSlabs(ChunkKernels& kernels, const GpuMover& gpu, const SlabWork& work, copier_call::Copied& answer)
    : kernels_(kernels), gpu_(gpu), work_(work), answer_(answer) {
  for (const Slab& slab : work.slabs) {
    const RegionSpec spec{
        .name = "slab", .device = formatted("cuda:{}", gpu.index()), .bytes = slab.bytes, .writable = true};
    if (slab.fd) {
      slabs_.push_back(Region::open(spec, {spec.name, spec.device, slab.bytes, true, duplicate(slab.fd.get())}));
    } else {
      answer.created_slabs.push_back(slabs_.emplace_back(Region::create(spec)).commit().fd);
    }
    for (uint64_t offset = 0; offset < slab.bytes; offset += kChunkBytes)
      chunks_.push_back({slabs_.size() - 1, offset});
  }
  if (work.kind != SlabWork::Kind::kHash && work.slots.size() != chunks_.size())
    fail("the baseline is that of other slabs");
}

std::vector<std::byte*> MappedSlabs::addresses_of(const std::vector<size_t>& chunks) const {
  std::vector<std::byte*> addresses;
  addresses.reserve(chunks.size());
  for (const size_t chunk : chunks) addresses.push_back(address_of(chunk));
  return addresses;
}

uint64_t MappedSlabs::place_in_store(size_t chunk) const {
  const uint64_t offset = work_.slots[chunk] * kChunkBytes;
  if (offset + kChunkBytes > work_.store.bytes) fail_input("its baseline has been cut short");
  return offset;
}

std::vector<size_t> MappedSlabs::differing(const std::vector<size_t>& among) const {
  const std::vector<ChunkDigest> digests = kernels_.hash(addresses_of(among), work_.secret);
  std::vector<size_t> found;
  for (size_t i = 0; i < among.size(); ++i) {
    if (digests[i] != work_.digests.at(among[i])) found.push_back(among[i]);
  }
  return found;
}

// The copy engines do it, because the driver's restore of a process makes no headway while a long kernel runs.
// Neighbours in a slab are neighbours in the store, and go in one copy.
void MappedSlabs::move(const std::vector<size_t>& chunks, std::byte* store, bool saving) const {
  for (size_t first = 0, end = 1; first < chunks.size(); first = end++) {
    while (end < chunks.size() && chunks[end] == chunks[end - 1] + 1 && chunks_[chunks[end]].offset != 0) ++end;
    place_in_store(chunks[end - 1]);
    std::byte* const stored = store + place_in_store(chunks[first]);
    std::byte* const in_slab = address_of(chunks[first]);
    gpu_.move(saving ? in_slab : stored, saving ? stored : in_slab, {{.bytes = (end - first) * kChunkBytes}}, !saving);
  }
}

void MappedSlabs::repair(std::vector<size_t> chunks, std::byte* store, bool pinned) {
  answer_.repaired_bytes = chunks.size() * kChunkBytes;
  const auto zeros = std::ranges::stable_partition(chunks, [this](size_t chunk) { return work_.slots[chunk] >= 0; });
  kernels_.zero(addresses_of({zeros.begin(), zeros.end()}));
  chunks.erase(zeros.begin(), zeros.end());
  if (pinned) {
    move(chunks, store, false);
  } else {
    std::vector<ChunkKernels::Read> reads;
    reads.reserve(chunks.size());
    for (const size_t chunk : chunks) reads.push_back({place_in_store(chunk), address_of(chunk)});
    kernels_.read(work_.store.fd.get(), reads);
  }
  // The store may have been read from a disk, so what came from it is not trusted either.
  answer_.corrupt = !differing(chunks).empty();
}

void MappedSlabs::carry_out(std::byte* store, bool pinned) {
  if (work_.start) {
    pollfd start{work_.start.get(), POLLIN};
    TEMP_FAILURE_RETRY(::poll(&start, 1, -1));
    if ((start.revents & POLLIN) == 0) fail("its slabs are still in use");
  }
  std::vector<size_t> all(chunks_.size());
  std::iota(all.begin(), all.end(), 0);
  if (work_.kind == SlabWork::Kind::kHash) {
    answer_.digests = kernels_.hash(addresses_of(all), work_.secret);
  } else if (work_.kind == SlabWork::Kind::kSave) {
    std::erase_if(all, [this](size_t chunk) { return work_.slots[chunk] < 0; });
    move(all, store, true);
  } else {
    repair(differing(all), store, pinned);
  }
}

}  // namespace stoker
