#pragma once

// How a warp of the large GEMM turns its 16 rows of sums into output.

#include "kernels/cuda/gemm/large_job.h"
#include "kernels/cuda/support/device_math.cuh"

namespace stoker::cuda::large {

inline constexpr int kWarpRows = 16;
inline constexpr int kLinePacks = 8;

// A warp's own shared memory.
struct WarpRoom {
  uint4 lines[kWarpRows][kLinePacks];  // some columns of the output, so that they leave in whole lines
  alignas(float4) float column_scales[kTileColumns.back()];

  __device__ __forceinline__ uint4& pack_at(int row, int pack) { return lines[row][pack ^ row % kLinePacks]; }
};

// Of each eight columns, an *octet*, a thread holds two: first for the row lane / 4, and then for the eighth after it.
template <int kColumns, bool kFp8>
class TileFinish {
 public:
  using Sums = float[kColumns / 2];

  // Starts the loads of the scales, which then arrive while the tile is multiplied.
  __device__ __forceinline__ TileFinish(const Job& job, WarpRoom& room, int first_row, int first_column, int part)
      : job_(job), room_(room), first_row_(first_row), first_column_(first_column), part_(part) {
    if constexpr (kFp8) {
      const int within = lane() * kPackElements;
      const int column = first_column + within / (kColumns / 2) * job.half_distance + within % (kColumns / 2);
      column_scales_ = Pack::load(job.fp8_weights.scales + min(column, job.shape.columns - kPackElements));
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        row_scales_[which] = job.fp8_input.scales[min(first_row + lane() / 4 + 8 * which, job.shape.rows - 1)];
      }
    }
  }

  __device__ __forceinline__ void write(const Sums& sums) const {
    if (first_row_ >= job_.shape.rows) return;
    if constexpr (kFp8) {
      column_scales_.store(room_.column_scales + lane() * kPackElements);
      __syncwarp();
    }
    if (job_.shape.finish != Finish::kSwiGlu) {
      return write_octets<kOctets>([&](int octet) { return products(sums, octet); });
    }
    write_octets<kOctets / 2>([&](int octet) {
      const float4 gate = products(sums, octet);
      const float4 up = products(sums, kOctets / 2 + octet);
      return float4{swiglu(gate.x, up.x), swiglu(gate.y, up.y), swiglu(gate.z, up.z), swiglu(gate.w, up.w)};
    });
  }

 private:
  static constexpr int kOctets = kColumns / 8;
  static_assert(kOctets % 4 == 0 && kColumns <= kWarpSize * kPackElements);

  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

  __device__ __forceinline__ float4 products(const Sums& sums, int octet) const {
    const float4 four{sums[4 * octet], sums[4 * octet + 1], sums[4 * octet + 2], sums[4 * octet + 3]};
    if constexpr (!kFp8) return four;
    const float2 scales = reinterpret_cast<const float2*>(room_.column_scales)[4 * octet + lane() % 4];
    return {four.x * scales.x * row_scales_[0], four.y * scales.y * row_scales_[0], four.z * scales.x * row_scales_[1],
            four.w * scales.y * row_scales_[1]};
  }

  template <int kCount, typename Values>
  __device__ __forceinline__ void write_octets(Values values_at) const {
#pragma unroll
    for (int first = 0; first < kCount; first += kLinePacks) {
      const int packs = min(kCount - first, kLinePacks);
#pragma unroll
      for (int pack = 0; pack < packs; pack += 2) {
        const float4 left = values_at(first + pack);
        const float4 right = values_at(first + pack + 1);
        const Pack values{{left.x, left.y, left.z, left.w, right.x, right.y, right.z, right.w}};
        store_fragments(&room_.pack_at(lane() % kWarpRows, pack + lane() / kWarpRows), values.as_bf16());
      }
      __syncwarp();
      write_lines(first_column_ + first * kPackElements, packs);
      __syncwarp();
    }
  }

  __device__ __forceinline__ void write_lines(int first_column, int packs) const {
    const int stride = output_stride(job_.shape);
    const int pack = lane() % kLinePacks;
    const int column = first_column + pack * kPackElements;
#pragma unroll
    for (int first = 0; first < kWarpRows; first += kWarpSize / kLinePacks) {
      const int row = first + lane() / kLinePacks;
      const uint4 values = room_.pack_at(row, pack);
      if (pack >= packs || column >= stride || first_row_ + row >= job_.shape.rows) continue;
      const int64_t line = part_ * job_.shape.rows + first_row_ + row;
      auto* to = reinterpret_cast<uint4*>(static_cast<Bf16*>(job_.output) + line * stride + column);
      job_.shape.finish == Finish::kAdd ? add_to(to, values) : __stcg(to, values);
    }
  }

  // The reverse of load_fragments().
  static __device__ __forceinline__ void store_fragments(uint4* piece, uint4 fragments) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(piece)),
                 "r"(fragments.x), "r"(fragments.y), "r"(fragments.z), "r"(fragments.w)
                 : "memory");
  }

  // The L2 cache does the adding, so nothing waits for a load. No other thread adds to the same values.
  static __device__ __forceinline__ void add_to(uint4* sums, uint4 values) {
    asm volatile("red.global.add.noftz.v4.bf16x2 [%0], {%1,%2,%3,%4};" ::"l"(__cvta_generic_to_global(sums)),
                 "r"(values.x), "r"(values.y), "r"(values.z), "r"(values.w)
                 : "memory");
  }

  const Job& job_;
  WarpRoom& room_;
  int first_row_;
  int first_column_;
  int part_;
  Pack column_scales_ = {};
  float row_scales_[2] = {};
};

}  // namespace stoker::cuda::large
