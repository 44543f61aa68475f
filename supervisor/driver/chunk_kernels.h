#pragma once

#include <mutex>
#include <span>
#include <vector>

#include "supervisor/driver/chunk_hash.h"
#include "supervisor/driver/gpu_mover.h"

namespace stoker {

// Hashes, zeroes and fills chunks of kChunkBytes on one GPU. Any thread may call. If the driver cannot compile the
// kernels, the same is done through plain copies and the reference hash.
class ChunkKernels {
 public:
  explicit ChunkKernels(const GpuMover& gpu);
  ChunkKernels(ChunkKernels&&) = delete;

  bool compiled() const { return hash_ != nullptr; }

  std::vector<ChunkDigest> hash(std::span<std::byte* const> chunks, uint64_t secret);

  void zero(std::span<std::byte* const> chunks);

  struct Read {
    uint64_t offset = 0;
    std::byte* to = nullptr;
  };
  // Fills chunks of the GPU's from a file. That is several times as fast as copying from a mapping of it.
  void read(int file, std::span<const Read> reads) const;

 private:
  template <typename Item>
  cu::Address upload(std::span<const Item> items, uint64_t offset) const;

  const GpuMover& gpu_;
  cu::Function hash_ = nullptr;
  cu::Function zero_ = nullptr;
  std::mutex scratch_in_use_;
  cu::Address scratch_ = 0;  // for the kernels' lists; it ends with the context
};

}  // namespace stoker
