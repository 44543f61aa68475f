#pragma once

#include "ipc/region.h"
#include "supervisor/driver/chunk_kernels.h"
#include "supervisor/driver/copier_protocol.h"

namespace stoker {

// The copier's side of a copier_call::SlabWork. It has the slabs mapped for as long as it lives.
class MappedSlabs {
 public:
  // Creates those that have no descriptor.
  MappedSlabs(ChunkKernels& kernels, const GpuMover& gpu, const copier_call::SlabWork& work,
              copier_call::Copied& answer);

  // `store` is where the baseline's chunks are in this process.
  void carry_out(std::byte* store, bool pinned);

 private:
  struct Chunk {
    size_t slab = 0;
    uint64_t offset = 0;
  };

  std::byte* address_of(size_t chunk) const { return slabs_[chunks_[chunk].slab].data() + chunks_[chunk].offset; }
  std::vector<std::byte*> addresses_of(const std::vector<size_t>& chunks) const;
  uint64_t place_in_store(size_t chunk) const;
  std::vector<size_t> differing(const std::vector<size_t>& among) const;
  void move(const std::vector<size_t>& chunks, std::byte* store, bool saving) const;
  void repair(std::vector<size_t> chunks, std::byte* store, bool pinned);

  ChunkKernels& kernels_;
  const GpuMover& gpu_;
  const copier_call::SlabWork& work_;
  copier_call::Copied& answer_;
  std::vector<Region> slabs_;
  std::vector<Chunk> chunks_;
};

}  // namespace stoker
