#pragma once

#include "kernels/cuda/attention/fragments.cuh"
#include "kernels/cuda/attention/params.h"

// Numbers the work of a batch whose lengths only the device knows. A whole warp calls each function.

namespace stoker::attention {

constexpr int blocks_for(int count, int block) { return (count + block - 1) / block; }

template <typename Size>
__device__ __forceinline__ int total_size(int sequences, Size size_of) {
  int total = 0;
  for (int sequence = lane_index(); sequence < sequences; sequence += kWarpThreads) total += size_of(sequence);
  return __reduce_add_sync(kAllLanes, total);
}

struct Place {
  int sequence;  // `sequences` if the index is past the end
  int offset;
};

// Where item `index` falls when each sequence in turn has size_of(sequence) items.
template <typename Size>
__device__ __forceinline__ Place locate(int index, int sequences, Size size_of) {
  const int lane = lane_index();
  for (int first = 0; first < sequences; first += kWarpThreads) {
    const int size = first + lane < sequences ? size_of(first + lane) : 0;
    int end = size;
#pragma unroll
    for (int distance = 1; distance < kWarpThreads; distance *= 2) {
      const int before = __shfl_up_sync(kAllLanes, end, distance);
      if (lane >= distance) end += before;
    }
    if (const unsigned reached = __ballot_sync(kAllLanes, index < end)) {
      const int owner = __ffs(reached) - 1;
      return {first + owner, index - __shfl_sync(kAllLanes, end - size, owner)};
    }
    index -= __shfl_sync(kAllLanes, end, kWarpThreads - 1);
  }
  return {sequences, 0};
}

__device__ __forceinline__ const int32_t* pages_of(const Params& params, int sequence) {
  return params.batch.page_table + int64_t{sequence} * params.batch.page_table_stride;
}

}  // namespace stoker::attention
