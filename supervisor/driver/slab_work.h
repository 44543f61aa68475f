#pragma once

#include "ipc/region.h"
#include "supervisor/driver/chunk_kernels.h"
#include "supervisor/driver/copier_protocol.h"

namespace stoker {

// The copier's side of a copier_call::SlabWork. It has the slabs mapped for as long as it lives.
class MappedSlabs {
 public:
  // Creates those that have no descriptor.
  MappedSlabs(ChunkKernels& kernels, int gpu, const copier_call::SlabWork& work, copier_call::Copied& answer);

  // `store` is where the baseline's chunks are in this process.
  void carry_out(std::byte* store, bool pinned);

 private:
  std::byte* stored(std::byte* store, size_t chunk) const;
  std::vector<size_t> differing(const std::vector<size_t>& among) const;

  ChunkKernels& kernels_;
  const copier_call::SlabWork& work_;
  copier_call::Copied& answer_;
  std::vector<Region> regions_;
  std::vector<std::byte*> chunks_;
};

}  // namespace stoker
