#include "kernels/cuda/attention/fp8_mma.cuh"
#include "kernels/cuda/attention/ragged.cuh"
#include "kernels/cuda/attention/widen.h"
#include "kernels/cuda/support/launch.cuh"

namespace stoker::attention {
namespace {

constexpr int kThreads = 256;

// Of the lower two bytes.
__device__ uint32_t to_bf16_pair(uint32_t bytes) {
  const float2 pair = unpack_half(widen_pair(bytes));
  return pack_bf16(pair.x, pair.y);
}

// A block for each page, head of K or V, and sequence.
__global__ __launch_bounds__(kThreads) void widen_kernel(const __grid_constant__ Params params) {
  cuda::let_next_kernel_start();
  cuda::wait_for_earlier_kernels();
  const int sequence = blockIdx.z;
  const int length = params.batch.kv_lengths[sequence];
  const int first_position = length - (params.query_starts[sequence + 1] - params.query_starts[sequence]);
  const int first_read = max(first_position + 1 - params.batch.window, 0) / kBlockKeys * kBlockKeys;
  const int first_key = blockIdx.x * kPageTokens;
  if (first_key < first_read || first_key >= length) return;

  const KvLayout& layout = params.cache.layout;
  const int64_t first = layout.keys(pages_of(params, sequence)[blockIdx.x], params.layer, blockIdx.y);
  const auto* from = reinterpret_cast<const uint2*>(static_cast<const Fp8*>(params.cache.base) + first);
  auto* to = reinterpret_cast<uint4*>(params.cache.widened +
                                      layout.widened().keys(sequence * gridDim.x + blockIdx.x, 0, blockIdx.y));
#pragma unroll 2
  for (int i = threadIdx.x; i < layout.head_elements() / sizeof(uint2); i += kThreads) {
    const auto [low, high] = __ldcs(from + i);
    to[i] = {to_bf16_pair(low), to_bf16_pair(low >> 16), to_bf16_pair(high), to_bf16_pair(high >> 16)};
  }
}

}  // namespace

void widen_pages(const Params& params, int pages, cudaStream_t stream) {
  const dim3 grid(pages, 2 * params.cache.layout.kv_heads, params.batch.sequences);
  cuda::launch(widen_kernel, {.grid = grid, .block = kThreads}, stream, params);
}

}  // namespace stoker::attention
