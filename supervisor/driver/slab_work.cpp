#include "supervisor/driver/slab_work.h"

#include <numeric>

namespace stoker {

using copier_call::SlabWork;

MappedSlabs::MappedSlabs(ChunkKernels& kernels, int gpu, const SlabWork& work, copier_call::Copied& answer)
    : kernels_(kernels), work_(work), answer_(answer) {
  for (const Slab& slab : work.slabs) {
    const RegionSpec spec{.name = "slab", .device = formatted("cuda:{}", gpu), .bytes = slab.bytes, .writable = true};
    if (slab.fd) {
      regions_.push_back(Region::open(spec, {spec.name, spec.device, slab.bytes, true, duplicate(slab.fd.get())}));
    } else {
      answer.created_slabs.push_back(regions_.emplace_back(Region::create(spec)).commit().fd);
    }
    for (uint64_t offset = 0; offset < slab.bytes; offset += kChunkBytes)
      chunks_.push_back(regions_.back().data() + offset);
  }
  if (work.kind != SlabWork::Kind::kHash && work.slots.size() != chunks_.size())
    fail("the baseline is that of other slabs");
}

std::byte* MappedSlabs::stored(std::byte* store, size_t chunk) const {
  const int64_t slot = work_.slots[chunk];
  if (slot >= 0 && (slot + 1) * kChunkBytes > work_.store.bytes) fail_input("its baseline has been cut short");
  return slot < 0 ? nullptr : store + slot * kChunkBytes;
}

std::vector<size_t> MappedSlabs::differing(const std::vector<size_t>& among) const {
  std::vector<std::byte*> chunks;
  chunks.reserve(among.size());
  for (const size_t chunk : among) chunks.push_back(chunks_[chunk]);
  const std::vector<ChunkDigest> digests = kernels_.hash(chunks, work_.secret);
  std::vector<size_t> found;
  for (size_t i = 0; i < among.size(); ++i) {
    if (digests[i] != work_.digests.at(among[i])) found.push_back(among[i]);
  }
  return found;
}

void MappedSlabs::carry_out(std::byte* store, bool pinned) {
  if (work_.kind == SlabWork::Kind::kHash) {
    answer_.digests = kernels_.hash(chunks_, work_.secret);
    return;
  }
  std::vector<size_t> all(chunks_.size());
  std::iota(all.begin(), all.end(), 0);
  std::vector<ChunkKernels::Copy> copies;
  if (work_.kind == SlabWork::Kind::kSave) {
    for (const size_t chunk : all) {
      if (std::byte* to = stored(store, chunk)) copies.push_back({chunks_[chunk], to});
    }
    return kernels_.copy(copies, pinned);
  }
  std::vector<size_t> copied;
  for (const size_t chunk : differing(all)) {
    if (copies.emplace_back(stored(store, chunk), chunks_[chunk]).from != nullptr) copied.push_back(chunk);
  }
  kernels_.copy(copies, pinned);
  answer_.repaired_bytes = copies.size() * kChunkBytes;
  // The store may have been read from a disk, so what came from it is not trusted either.
  answer_.corrupt = !differing(copied).empty();
}

}  // namespace stoker
