#pragma once

#include "kernels/cuda/elementwise/rope_store.cuh"
#include "kernels/cuda/gemm/medium_job.h"
#include "kernels/cuda/support/device_math.cuh"

namespace stoker::cuda::medium {

// What a block has summed of one input row. A *set* is eight pairs, which one thread finishes; their first and second
// values are four quads. The layout and its padding avoid bank conflicts for both writers and readers.
struct RowSums {
  float4 quads[4][20];
  static_assert(2 * kMaxUnits <= 20);
  alignas(float4) float squares;  // of the input

  // Where a lane's two columns of an octet belong.
  __device__ float2& place(int octet, int lane) {
    const int set = octet / 4 * 2 + octet % 2;
    return reinterpret_cast<float2*>(&quads[(octet & 2) + lane % 4 / 2][set])[lane % 2];
  }
};

// What a row's products still lack.
template <bool kFp8>
__device__ __forceinline__ float row_scale(const Job& job, int row, float squares) {
  if constexpr (kFp8) return job.fp8_input.scales[row];
  return job.norm.weights != nullptr ? inverse_rms(squares, job.shape.inner, job.norm.epsilon) : 1;
}

// Eight pairs of one row.
class PairSet {
 public:
  // Starts the loads from global memory.
  __device__ __forceinline__ PairSet(const Job& job, int row, int pair)
      : job_(job),
        row_(row),
        run_(job.run_of(pair)),
        offset_(job.offset_of(pair)),
        exists_(row < job.shape.rows && 2 * pair < job.shape.columns) {
    if (!exists_) return;
    const Bf16* addends = job.shape.finish == Finish::kAdd ? output_row<Bf16>() : nullptr;
    if (job.shape.finish == Finish::kRope) {
      addends = job.rope.bias;
      slot_ = job.rope.slots[row];
      const auto* rotations = reinterpret_cast<const float4*>(job.rope.rotations + row * job.pair_distance + offset_);
#pragma unroll
      for (int i = 0; i < 4; ++i) rotations_[i] = rotations[i];
    }
    if (addends == nullptr) return;
    addends_[0] = *reinterpret_cast<const uint4*>(addends + column(0));
    addends_[1] = *reinterpret_cast<const uint4*>(addends + column(1));
  }

  __device__ bool exists() const { return exists_; }

  // `sums` is in this block's shared memory, and the cluster's other blocks have theirs at the same place.
  __device__ __forceinline__ void gather(const RowSums* sums, int set) {
    if (job_.splits == 1) return add(sums->squares, [&](int quad) { return sums->quads[quad][set]; });
    // Four blocks at a time, to pay the latency once.
    for (int first = 0; first < job_.splits; first += 4) {
      float4 parts[4][4] = {};
      float squares[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i >= job_.splits) continue;
        const auto* theirs = static_cast<const RowSums*>(__cluster_map_shared_rank(sums, first + i));
        if (job_.norm.weights != nullptr) squares[i] = theirs->squares;
#pragma unroll
        for (int quad = 0; quad < 4; ++quad) parts[i][quad] = theirs->quads[quad][set];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) add(squares[i], [&](int quad) { return parts[i][quad]; });
    }
  }

  template <bool kFp8>
  __device__ __forceinline__ void finish() {
    const float scale = row_scale<kFp8>(job_, row_, squares_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Pack addends = Pack::of(addends_[half]);
      const Pack scales = kFp8 ? Pack::load(job_.fp8_weights.scales + column(half)) : Pack{};
#pragma unroll
      for (int i = 0; i < kPackElements; ++i) {
        values_[half][i] = values_[half][i] * (kFp8 ? scale * scales[i] : scale) + addends[i];
      }
    }
    write();
  }

 private:
  template <typename Quads>
  __device__ __forceinline__ void add(float squares, Quads quad_at) {
    squares_ += squares;
#pragma unroll
    for (int quad = 0; quad < 4; ++quad) {
      const float4 part = quad_at(quad);
      float* to = &values_[quad / 2][quad % 2 * 4];
      to[0] += part.x;
      to[1] += part.y;
      to[2] += part.z;
      to[3] += part.w;
    }
  }

  __device__ int column(int half) const { return (2 * run_ + half) * job_.pair_distance + offset_; }

  template <typename T>
  __device__ T* output_row() const {
    return static_cast<T*>(job_.output) + row_ * output_stride(job_.shape);
  }

  __device__ __forceinline__ void write() {
    auto& [first, second] = values_;
    if (job_.shape.finish == Finish::kStoreFloat) {
      store(output_row<float>() + column(0));
    } else if (job_.shape.finish == Finish::kSwiGlu) {
#pragma unroll
      for (int i = 0; i < kPackElements; ++i) first[i] = swiglu(first[i], second[i]);
      first.store(output_row<Bf16>() + offset_);
    } else if (job_.shape.finish == Finish::kRope) {
      if (job_.rope.is_rotated(run_)) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          rotate(first[2 * i], second[2 * i], {rotations_[i].x, rotations_[i].y});
          rotate(first[2 * i + 1], second[2 * i + 1], {rotations_[i].z, rotations_[i].w});
        }
      }
      const HeadPlace place(job_.rope, output_row<Bf16>(), run_, slot_);
      place.store(offset_, first);
      place.store(offset_ + job_.pair_distance, second);
    } else {
      store(output_row<Bf16>() + column(0));
    }
  }

  template <typename T>
  __device__ __forceinline__ void store(T* to) const {
    values_[0].store(to);
    values_[1].store(to + job_.pair_distance);
  }

  const Job& job_;
  int row_;
  int run_;
  int offset_;
  bool exists_;
  int32_t slot_ = kNoSlot;
  float4 rotations_[4] = {};
  uint4 addends_[2] = {};
  Pack values_[2] = {};
  float squares_ = 0;
};

// The blocks of a cluster divide the rows between them. All computing threads call it, and `wait` returns once each
// block has written its `sums`.
template <int kUnits, bool kFp8, typename Wait>
__device__ __forceinline__ void finish_rows(const Job& job, const RowSums* sums, int first_pair, int rank, Wait wait) {
  constexpr int kSets = 2 * kUnits;
#pragma unroll 1
  for (int first = 0; first == 0 || first / kSets * job.splits + rank < job.shape.rows; first += kComputeThreads) {
    const int item = first + threadIdx.x;
    const int row = item / kSets * job.splits + rank;
    PairSet set(job, row, first_pair + item % kSets * kPackElements);
    __syncwarp();
    if (first == 0) wait();
    if (!set.exists()) continue;
    set.gather(sums + row, item % kSets);
    set.finish<kFp8>();
  }
}

}  // namespace stoker::cuda::medium
