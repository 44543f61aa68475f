#pragma once

#include <mutex>
#include <span>
#include <vector>

#include "supervisor/driver/chunk_hash.h"
#include "supervisor/driver/gpu_mover.h"

namespace stoker {

// Hashes and copies chunks of kChunkBytes on one GPU. Any thread may call. If the driver cannot compile the kernels,
// the same is done through plain copies and the reference hash.
class ChunkKernels {
 public:
  explicit ChunkKernels(const GpuMover& gpu);
  ChunkKernels(ChunkKernels&&) = delete;

  bool compiled() const { return hash_ != nullptr; }

  std::vector<ChunkDigest> hash(std::span<std::byte* const> chunks, uint64_t secret);

  // One end is a chunk of the GPU's, and the other is in the host's memory. A null `from` stands for zeros.
  struct Copy {
    const std::byte* from = nullptr;
    std::byte* to = nullptr;
  };
  // `pinned` says that the host's memory is pinned, so that a kernel can reach it.
  void copy(std::span<const Copy> copies, bool pinned);

 private:
  void copy_by_kernel(std::span<const Copy> copies);
  template <typename Item>
  cu::Address upload(std::span<const Item> items, uint64_t offset) const;

  const GpuMover& gpu_;
  cu::Function hash_ = nullptr;
  cu::Function copy_ = nullptr;
  std::mutex scratch_in_use_;
  cu::Address scratch_ = 0;  // for the kernels' lists; it ends with the context
};

}  // namespace stoker
