#pragma once

#include "kernels/cuda/elementwise/elementwise.h"
#include "kernels/cuda/support/device_math.cuh"

namespace stoker::cuda {

// Where one head of a row [Q, K, V] belongs: in the row itself for Q, else in the cache, and for a padding row nowhere.
class HeadPlace {
 public:
  __device__ HeadPlace(const RopeStore& rope, Bf16* row, int head, int32_t slot) {
    const KvLayout& layout = rope.layout;
    if (head < rope.heads) {
      values_ = row + head * layout.head_dim;
    } else if (slot != kNoSlot) {
      // The heads of V follow those of K, in the cache as in the row.
      const int64_t first = layout.keys(slot / KvLayout::kPageTokens, rope.layer, head - rope.heads) +
                            slot % KvLayout::kPageTokens * layout.head_dim;
      values_ = static_cast<std::byte*>(rope.cache) + first * layout.element_bytes();
      fp8_ = layout.fp8;
    }
  }

  __device__ void store(int column, const Pack& pack) const {
    if (fp8_) {
      static_cast<uint2*>(values_)[column / kPackElements] = pack.as_fp8(1);
    } else if (values_ != nullptr) {
      pack.store(static_cast<Bf16*>(values_) + column);
    }
  }

  __device__ void store(int column, float value) const {
    if (fp8_) {
      static_cast<Fp8*>(values_)[column] = {__nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3)};
    } else if (values_ != nullptr) {
      static_cast<Bf16*>(values_)[column] = narrow(value);
    }
  }

 private:
  void* values_ = nullptr;
  bool fp8_ = false;
};

}  // namespace stoker::cuda
