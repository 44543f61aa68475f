#pragma once

#include <atomic>
#include <cstddef>
#include <string>
#include <vector>

#include "base/clock.h"
#include "ipc/cuda_context.h"
#include "supervisor/driver/copier_protocol.h"

namespace stoker {

// The spans, cut so that none is longer than `piece_bytes`.
std::vector<Span> pieces_of(const std::vector<Span>& spans, uint64_t piece_bytes);

// Moves bytes to, from and within one GPU. Any thread may call.
//
// The driver zeroes freed memory in the background, with the copy engine that also brings bytes from the host, and
// those then come at half their rate or less. So for that while a kernel fetches them instead. It is not used at other
// times, because it is a little slower than a free engine and takes turns with other processes' kernels.
class GpuMover {
 public:
  explicit GpuMover(const std::string& uuid);
  GpuMover(GpuMover&&) = delete;

  int index() const { return index_; }
  const PrimaryContext& context() const { return context_; }

  // Returns once all has arrived, and tells how many of the bytes the kernel has moved.
  uint64_t move(const std::byte* from, std::byte* to, const std::vector<Span>& spans, bool from_pinned) const;

  // Notes that this much of the GPU's memory is being freed. Returns when it should be all zero.
  Instant note_freed(uint64_t bytes);

  // The first allocation after zeroing takes that memory back into the driver's pool, which costs 0.3 ms for each GB.
  // This makes one, so that a wake need not. It never throws.
  void reclaim() const;

 private:
  bool fetch(const std::byte* from, std::byte* to, uint64_t bytes) const;

  int index_;
  PrimaryContext context_;
  cu::Function kernel_ = nullptr;  // none if the driver cannot compile it
  std::atomic<Instant> zeroed_at_{};
};

}  // namespace stoker
