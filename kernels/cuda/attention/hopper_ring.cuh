#pragma once

#include <cutlass/arch/barrier.h>

#include "kernels/cuda/attention/fragments.cuh"

namespace stoker::attention {

// The barriers of a queue in shared memory from one warp, which fills slots through the copy engine, to several that
// read them. Items are numbered from zero for the life of the kernel. Whole warps call every function but init().
template <int kSlots>
class Ring {
 public:
  __device__ __forceinline__ void init(int reading_warps) {
    for (int slot = 0; slot < kSlots; ++slot) {
      Barrier::init(&filled_[slot], 1);
      Barrier::init(&emptied_[slot], reading_warps);
    }
  }

  // Waits for room. One lane then calls start(slot, barrier), which starts copies of `bytes` in all that signal the
  // barrier. What else it stores is visible to the readers too.
  template <typename Start>
  __device__ __forceinline__ void fill(unsigned item, int bytes, Start start) {
    const int slot = item % kSlots;
    Barrier::wait(&emptied_[slot], phase(item) ^ 1);
    if (cute::elect_one_sync()) {
      start(slot, &filled_[slot]);
      Barrier::arrive_and_expect_tx(&filled_[slot], bytes);
    }
    __syncwarp();
  }

  // Returns the item's slot.
  __device__ __forceinline__ int wait(unsigned item) {
    Barrier::wait(&filled_[item % kSlots], phase(item));
    return item % kSlots;
  }

  __device__ __forceinline__ void release(unsigned item) {
    if (cute::elect_one_sync()) Barrier::arrive(&emptied_[item % kSlots]);
  }

 private:
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

  static constexpr unsigned phase(unsigned item) { return item / kSlots % 2; }

  uint64_t filled_[kSlots];
  uint64_t emptied_[kSlots];
};

}  // namespace stoker::attention
