#pragma once

#include "kernels/cuda/elementwise/rope_store.cuh"
#include "kernels/cuda/gemm/skinny_ring.cuh"

namespace stoker::cuda::skinny {

// A warp's share of one input row's results: a sum for each row of the tile, then the input's sum of squares.
using PartialSums = float[kTileRows + 1];

// The sum of one place in all warps' results for a row.
__device__ inline float total(const PartialSums* partials, int rows, int row, int place) {
  float sum = 0;
  for (int warp = 0; warp < kWarps; ++warp) sum += partials[warp * rows + row][place];
  return sum;
}

// Finishes one pair of one row. It is made when the tile begins, so that what it reads has arrived by the end.
class PairWriter {
 public:
  __device__ static int row() { return threadIdx.x / kTilePairs; }

  __device__ PairWriter(const Job& job, int tile_pair, int end_pair)
      : job_(job), pair_(tile_pair + threadIdx.x % kTilePairs), exists_(row() < job.shape.rows && pair_ < end_pair) {
    if (!exists_) return;
    column_ = job.first_column(pair_);
    if (job.shape.fp8) {
      weight_scales_ = {job.fp8_weights.scales[column_], job.fp8_weights.scales[column_ + job.pair_distance]};
    }
    const Bf16* addends = job.shape.finish == Finish::kAdd ? output_row<Bf16>() : nullptr;
    if (job.shape.finish == Finish::kRope) {
      addends = job.rope.bias;
      slot_ = job.rope.slots[row()];
      rotation_ = job.rope.rotations[row() * job.pair_distance + pair_ % job.pair_distance];
    }
    if (addends != nullptr) {
      first_addend_ = addends[column_].bits;
      second_addend_ = addends[column_ + job.pair_distance].bits;
    }
  }

  __device__ bool exists() const { return exists_; }

  // `scale` is the input row's.
  __device__ void write(const PartialSums* partials, float scale) const {
    const auto sum = [&](int line) { return total(partials, job_.shape.rows, row(), line + threadIdx.x % kTilePairs); };
    finish(sum(0) * (scale * weight_scales_.x) + widen(first_addend_),
           sum(kTilePairs) * (scale * weight_scales_.y) + widen(second_addend_));
  }

 private:
  template <typename T>
  __device__ T* output_row() const {
    return static_cast<T*>(job_.output) + row() * output_stride(job_.shape);
  }

  // The last pair of an odd number of columns reaches into the row's padding.
  __device__ void finish(float first, float second) const {
    if (job_.shape.finish == Finish::kStoreFloat) {
      *reinterpret_cast<float2*>(output_row<float>() + column_) = {first, second};
    } else if (job_.shape.finish == Finish::kSwiGlu) {
      output_row<Bf16>()[pair_] = narrow(swiglu(first, second));
    } else if (job_.shape.finish == Finish::kRope) {
      const int head = pair_ / job_.pair_distance;
      if (job_.rope.is_rotated(head)) rotate(first, second, rotation_);
      const HeadPlace place(job_.rope, output_row<Bf16>(), head, slot_);
      place.store(pair_ % job_.pair_distance, first);
      place.store(pair_ % job_.pair_distance + job_.pair_distance, second);
    } else {
      Bf16* to = output_row<Bf16>() + column_;
      to[0] = narrow(first);
      to[job_.pair_distance] = narrow(second);
    }
  }

  const Job& job_;
  int pair_;
  bool exists_;
  int column_ = 0;
  uint32_t first_addend_ = 0;
  uint32_t second_addend_ = 0;
  int32_t slot_ = kNoSlot;
  float2 rotation_{};
  float2 weight_scales_{1, 1};
};

}  // namespace stoker::cuda::skinny
