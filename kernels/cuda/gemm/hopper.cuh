#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>

// What the GEMMs for Hopper share: rings in shared memory that TMA fills, and operands that wgmma reads from them.

namespace stoker::cuda::hopper {

namespace gmma = cute::SM90::GMMA;
using Barrier = cutlass::arch::ClusterTransactionBarrier;

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kSwizzleBytes = 128;  // of a line of an operand
inline constexpr int kSliceBytes = 32;     // the part of each line that one instruction multiplies
inline constexpr auto kK = gmma::Major::K;
inline constexpr auto kReadOnce = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST);
inline constexpr auto kReadAgain = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);

// A place in a ring.
struct Cursor {
  __device__ void advance(int stages) {
    if (++stage < stages) return;
    stage = 0;
    phase ^= 1;
  }

  int stage = 0;
  unsigned phase = 0;
};

// Describes to wgmma an operand of swizzled lines at that address in shared memory.
__device__ __forceinline__ uint64_t describe_lines(uint32_t address) {
  constexpr int kOffsetUnit = 16;
  cute::GmmaDescriptor layout;
  layout.bitfield.layout_type_ = static_cast<uint8_t>(gmma::LayoutType::B128);
  layout.bitfield.stride_byte_offset_ = 8 * kSwizzleBytes / kOffsetUnit;
  layout.reg32_[0] += address / kOffsetUnit;
  return layout;
}

// Keeps the compiler from moving uses of the registers across the start or the end of a batch.
template <int kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(sums[i]);
}

}  // namespace stoker::cuda::hopper
