#include "kernels/cuda/support/probes.h"

#include "kernels/common/sampling.h"
#include "kernels/cuda/support/device_math.cuh"
#include "kernels/cuda/support/launch.cuh"

namespace stoker::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kSpots = 2048;

__device__ size_t first_index() { return size_t{blockIdx.x} * kThreads + threadIdx.x; }
__device__ size_t index_step() { return size_t{gridDim.x} * kThreads; }

__device__ Bf16 random_at(size_t index, float deviation) {
  return narrow(((mix_bits(index + 1) >> 40) * 0x1p-24F - 0.5F) * sqrtf(12) * deviation);
}

__global__ void fill_kernel(Bf16* values, size_t count, float deviation, size_t first) {
  wait_for_earlier_kernels();
  for (size_t i = first_index(); i < count; i += index_step()) values[i] = random_at(first + i, deviation);
}

__global__ void fill_fp8_kernel(Fp8* values, size_t count, float deviation) {
  wait_for_earlier_kernels();
  for (size_t i = first_index(); i < count; i += index_step()) {
    values[i] = {__nv_cvt_float_to_fp8(widen(random_at(i, deviation).bits), __NV_SATFINITE, __NV_E4M3)};
  }
}

__global__ void evict_kernel(const uint4* memory, size_t count) {
  wait_for_earlier_kernels();
  for (size_t i = first_index(); i < count; i += index_step()) {
    asm volatile("{ .reg .b32 a, b, c, d; ld.volatile.global.v4.b32 {a, b, c, d}, [%0]; }" ::"l"(memory + i));
  }
}

__device__ Pack load_factor(const Bf16* values, const Fp8Matrix& fp8, int64_t row, int inner, int k) {
  if (fp8.values == nullptr) return Pack::load(values + row * inner + k);
  Pack pack;
  for (int i = 0; i < kPackElements; ++i) pack[i] = widen_fp8(fp8.values[row * inner + k + i]) * fp8.scales[row];
  return pack;
}

// One warp for each spot. The first is the last element, where a kernel is likeliest to go wrong.
__global__ void spot_check_kernel(const Projection job, bool* wrong) {
  wait_for_earlier_kernels();
  const ProjectionShape& shape = job.shape;
  const uint64_t spot = mix_bits(blockIdx.x);
  const int64_t row = shape.output_rows() - 1 - static_cast<uint32_t>(spot) % shape.output_rows();
  const int64_t column = shape.columns - 1 - static_cast<uint32_t>(spot >> 32) % shape.columns;
  const int64_t expert = shape.experts > 0 ? job.routing.choices[row].expert : 0;
  float sum = 0;
  float squares = 0;
  for (int k = threadIdx.x * kPackElements; k < shape.inner; k += kWarpSize * kPackElements) {
    Pack products = load_factor(job.input, job.fp8_input, job.input_row_of(row), shape.inner, k);
    const Pack weights = load_factor(job.weights, job.fp8_weights, expert * shape.columns + column, shape.inner, k);
    for (int i = 0; i < kPackElements; ++i) sum += products[i] *= weights[i];
    squares += products.sum_of_squares();
  }
  const int64_t index = row * output_stride(shape) + column;
  sum = warp_reduce(sum, Sum{});
  const float expected = sum + (shape.finish == Finish::kAdd ? widen(random_at(index, 1).bits) : 0);
  const float actual = shape.finish == Finish::kStoreFloat ? static_cast<const float*>(job.output)[index]
                                                           : widen(static_cast<const Bf16*>(job.output)[index].bits);
  // cuBLASLt may round the sum to bf16 before it adds, and again after. The last term is for the order of summing,
  // and for rounded parts that cancel.
  const float tolerance = 0x1p-7F * (fabsf(sum) + fabsf(expected) + 2 * sqrtf(warp_reduce(squares, Sum{})));
  if (threadIdx.x == 0 && isfinite(expected) && !(fabsf(actual - expected) <= tolerance)) *wrong = true;
}

LaunchShape whole_gpu() { return {.grid = dim3(8 * current_gpu().sm_count), .block = dim3(kThreads)}; }

}  // namespace

int loaded_generation() { return load_kernel(reinterpret_cast<const void*>(fill_kernel)).ptxVersion; }

void fill_random(Bf16* values, size_t count, float deviation, cudaStream_t stream, uint32_t seed) {
  launch(fill_kernel, whole_gpu(), stream, values, count, deviation, size_t{seed} << 40);
}

void fill_random(Fp8* values, size_t count, float deviation, cudaStream_t stream) {
  launch(fill_fp8_kernel, whole_gpu(), stream, values, count, deviation);
}

void evict_cache(std::span<std::byte> memory, cudaStream_t stream) {
  launch(evict_kernel, whole_gpu(), stream, reinterpret_cast<const uint4*>(memory.data()),
         memory.size() / sizeof(uint4));
}

void spot_check(const Projection& projection, bool* wrong, cudaStream_t stream) {
  launch(spot_check_kernel, {.grid = dim3(kSpots), .block = dim3(kWarpSize)}, stream, projection, wrong);
}

}  // namespace stoker::cuda
