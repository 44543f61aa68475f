#pragma once

#include "kernels/cuda/attention/fragments.cuh"
#include "kernels/cuda/attention/params.h"

namespace stoker::attention {

// Four columns of one query's attention over some of its keys.
struct Partial {
  float4 output;
  float log_sum;  // of the softmax denominator, in base 2; minus infinity for no keys
};

// Combines part(0) to part(count - 1), always in the same order. Loads kBatch at a time, to pay their latency once.
template <int kBatch, typename Part>
__device__ __forceinline__ Partial merge_partials(int count, Part part) {
  float4 sum = {};
  float total_weight = 0;
  float offset = kNoScore;
  for (int first = 0; first < count; first += kBatch) {
    Partial parts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) parts[i] = part(min(first + i, count - 1));
    const float old_offset = offset;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) offset = fmaxf(offset, parts[i].log_sum);

    const float factor = fast_exp2(old_offset - offset);
    sum = {sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor};
    total_weight *= factor;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = first + i < count ? fast_exp2(parts[i].log_sum - offset) : 0;
      const float4& add = parts[i].output;
      sum = {sum.x + weight * add.x, sum.y + weight * add.y, sum.z + weight * add.z, sum.w + weight * add.w};
      total_weight += weight;
    }
  }
  const float inverse = total_weight == 0 ? 0 : __fdividef(1, total_weight);
  return {{sum.x * inverse, sum.y * inverse, sum.z * inverse, sum.w * inverse}, offset + __log2f(total_weight)};
}

// The blocks that share one head of one sequence.
struct Split {
  int first_block;
  int blocks;
};

// Global memory through which the blocks of a Split combine their results. A block's work is one run of pages, so it
// is first in at most one Split and a later member of at most one, and needs two slots.
struct SplitWorkspace {
  static constexpr int kSlotsPerBlock = 2;

  float4* outputs;     // [slot][group][head_dim / 4]
  float* log_sums;     // [slot][group]
  unsigned* arrivals;  // by first block; zero between kernels

  static constexpr int slot(const Split& split, int member) {
    return kSlotsPerBlock * (split.first_block + member) + (member == 0);
  }

  // Publishes what the block has written, and tells whether all the others already have. The whole block calls it.
  __device__ __forceinline__ bool arrives_last(const Split& split) const {
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
      const unsigned others = split.blocks - 1;
      unsigned earlier;
      // The last arrival wraps the count round to zero.
      asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                   : "=r"(earlier)
                   : "l"(arrivals + split.first_block), "r"(others)
                   : "memory");
      last = earlier == others;
    }
    return __syncthreads_or(last);
  }
};

}  // namespace stoker::attention
