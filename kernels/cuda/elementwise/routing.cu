#include "kernels/cuda/elementwise/routing.h"

#include "kernels/cuda/support/device_math.cuh"
#include "kernels/cuda/support/launch.cuh"

namespace stoker::cuda {
namespace {

constexpr int kRouteWarps = 4;
constexpr int kLaneExperts = kMaxExperts / kWarpSize;
constexpr int kAddThreads = 64;
static_assert(kMaxExpertsPerToken <= kWarpSize);

// One warp for each row. Lane j makes the row's j-th choice.
__global__ void __launch_bounds__(kRouteWarps* kWarpSize) route_kernel(const Routing job, int rows) {
  wait_for_earlier_kernels();
  let_next_kernel_start();  // any sooner, and the experts' blocks would crowd onto the SMs that the router leaves free
  const int row = blockIdx.x * kRouteWarps + threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  if (row >= rows) return;
  const float* logits = job.logits + int64_t{row} * job.logits_stride;

  uint32_t keys[kLaneExperts];  // 0 for an expert that is taken or does not exist
#pragma unroll
  for (int i = 0; i < kLaneExperts; ++i) {
    const int expert = i * kWarpSize + lane;
    keys[i] = expert < job.experts ? max(to_key(logits[expert]), 1U) : 0;
  }
  int32_t chosen = 0;
  float logit = -INFINITY;
  for (int choice = 0; choice < job.per_token; ++choice) {
    uint32_t own_key = 0;
    uint32_t own_expert = 0;
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      own_expert = keys[i] > own_key ? i * kWarpSize + lane : own_expert;
      own_key = max(own_key, keys[i]);
    }
    const uint32_t key = __reduce_max_sync(~0U, own_key);
    const uint32_t expert = __reduce_min_sync(~0U, own_key == key ? own_expert : ~0U);
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) keys[i] = i * kWarpSize + lane == expert ? 0 : keys[i];
    if (lane == choice) {
      chosen = expert;
      logit = from_key(key);
    }
  }

  const float largest = __shfl_sync(~0U, logit, 0);
  const float weight = expf(logit - largest);
  float total = weight;
#pragma unroll
  for (int i = 0; i < kLaneExperts; ++i) {
    if (!job.normalized && keys[i] != 0) total += expf(from_key(keys[i]) - largest);
  }
  total = warp_reduce(total, Sum{});
  if (lane >= job.per_token) return;
  const int32_t choice = row * job.per_token + lane;
  job.choices[choice] = {chosen, weight / total};
  job.members[int64_t{chosen} * job.max_rows + atomicAdd(job.counts + chosen, 1)] = choice;
}

__global__ void add_experts_kernel(const Routing job, const Bf16* outputs, int width, Bf16* sums) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  if (blockIdx.x == 0 && blockIdx.y == 0) {
    for (int expert = threadIdx.x; expert < job.experts; expert += kAddThreads) job.counts[expert] = 0;
  }
  const int64_t row = blockIdx.x;
  const int column = (blockIdx.y * kAddThreads + threadIdx.x) * kPackElements;
  if (column >= width) return;
  Pack sum = Pack::load(sums + row * width + column);
#pragma unroll 8
  for (int i = 0; i < job.per_token; ++i) {
    const int64_t choice = row * job.per_token + i;
    const Pack output = Pack::load(outputs + choice * width + column);
    const float share = job.choices[choice].share;
    for (int j = 0; j < kPackElements; ++j) sum[j] += share * output[j];
  }
  sum.store(sums + row * width + column);
}

}  // namespace

void reset(const Routing& routing, cudaStream_t stream) {
  check(cudaMemsetAsync(routing.counts, 0, routing.experts * sizeof(int32_t), stream), "clear GPU memory");
}

void route(const Routing& routing, int rows, cudaStream_t stream) {
  launch(route_kernel, {.grid = dim3(ceil_div(rows, kRouteWarps)), .block = dim3(kRouteWarps * kWarpSize)}, stream,
         routing, rows);
}

void add_experts(const Routing& routing, const Bf16* outputs, int rows, int width, Bf16* sums, cudaStream_t stream) {
  launch(add_experts_kernel,
         {.grid = dim3(rows, ceil_div(width, kAddThreads * kPackElements)), .block = dim3(kAddThreads)}, stream,
         routing, outputs, width, sums);
}

}  // namespace stoker::cuda
