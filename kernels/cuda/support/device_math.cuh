#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <numbers>

#include "kernels/common/bf16.h"

namespace stoker::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kPackElements = 8;  // the bf16 values in one 16-byte access

__host__ __device__ constexpr int ceil_div(int value, int unit) { return (value + unit - 1) / unit; }

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }

__device__ inline float widen(uint32_t bf16_bits) { return __uint_as_float(bf16_bits << 16); }
__device__ inline Bf16 narrow(float value) { return {__bfloat16_as_ushort(__float2bfloat16_rn(value))}; }

// Eight consecutive values, loaded from and stored to 16-byte aligned bf16 or float.
struct Pack {
  float values[kPackElements];

  __device__ static Pack load(const Bf16* from) { return of(*reinterpret_cast<const uint4*>(from)); }

  __device__ static Pack load(const float* from) {
    const float4 low = reinterpret_cast<const float4*>(from)[0];
    const float4 high = reinterpret_cast<const float4*>(from)[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  __device__ static Pack of(uint4 raw) {
    return {{widen(raw.x), widen(raw.x >> 16), widen(raw.y), widen(raw.y >> 16), widen(raw.z), widen(raw.z >> 16),
             widen(raw.w), widen(raw.w >> 16)}};
  }

  __device__ void store(Bf16* to) const { *reinterpret_cast<uint4*>(to) = as_bf16(); }

  __device__ void store(float* to) const {
    reinterpret_cast<float4*>(to)[0] = {values[0], values[1], values[2], values[3]};
    reinterpret_cast<float4*>(to)[1] = {values[4], values[5], values[6], values[7]};
  }

  __device__ uint4 as_bf16() const { return {pair(0), pair(2), pair(4), pair(6)}; }

  // Each value times `factor`.
  __device__ uint2 as_fp8(float factor) const {
    const auto two = [&](int i) -> uint32_t {
      return __nv_cvt_float2_to_fp8x2({values[i] * factor, values[i + 1] * factor}, __NV_SATFINITE, __NV_E4M3);
    };
    return {two(0) | two(2) << 16, two(4) | two(6) << 16};
  }

  __device__ float& operator[](int index) { return values[index]; }
  __device__ float operator[](int index) const { return values[index]; }

  __device__ void operator+=(const Pack& other) {
    for (int i = 0; i < kPackElements; ++i) values[i] += other[i];
  }

  __device__ float sum_of_squares() const {
    float sum = 0;
    for (const float value : values) sum += value * value;
    return sum;
  }

  // The largest magnitude.
  __device__ float largest() const {
    float most = 0;
    for (const float value : values) most = fmaxf(most, fabsf(value));
    return most;
  }

 private:
  // If the compiler saw the two halves, it might keep each in a register of its own.
  __device__ uint32_t pair(int index) const {
    uint32_t both;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(values[index + 1]), "f"(values[index]));
    return both;
  }
};

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Copies a piece of 16 bytes into shared memory asynchronously, or zeroes it without reading.
__device__ inline void copy_piece(uint32_t to, const void* from, bool exists) {
  asm volatile(
      "{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip; }" ::"r"(to),
      "l"(from), "r"(uint32_t{exists})
      : "memory");
}

// The same for a piece that is read once, and should not displace what other kernels keep in L2. If ptxas 13.0
// finds a part of `to` that is the same for all lanes, it may make an illegal instruction; test_machine_code.py checks.
__device__ inline void stream_piece(uint32_t to, const void* from, bool exists) {
  asm volatile(
      "{ .reg .pred skip; .reg .b64 once; setp.eq.u32 skip, %2, 0; createpolicy.fractional.L2::evict_first.b64 once;"
      "  cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, skip, once; }" ::"r"(to),
      "l"(from), "r"(uint32_t{exists})
      : "memory");
}

// Closes a group of copies, which may be empty.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the latest kPending.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Each lane names a piece of 16 bytes in shared memory. Every eight lanes' pieces become one register of an MMA's
// operand.
__device__ inline uint4 load_fragments(uint32_t piece) {
  uint4 fragments;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(fragments.x), "=r"(fragments.y), "=r"(fragments.z), "=r"(fragments.w)
               : "r"(piece));
  return fragments;
}

__device__ inline float inverse_rms(float sum_of_squares, int count, float epsilon) {
  return rsqrtf(sum_of_squares / count + epsilon);
}

__device__ __forceinline__ float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// __expf() would spend three more instructions on results that are too small to change the sum.
__device__ inline float swiglu(float gate, float up) {
  return __fdividef(gate, 1 + fast_exp2(-std::numbers::log2e_v<float> * gate)) * up;
}

// `rotation` is a cosine and a sine.
__device__ inline void rotate(float& first, float& second, float2 rotation) {
  const float turned = first * rotation.x - second * rotation.y;
  second = second * rotation.x + first * rotation.y;
  first = turned;
}

// Keys are ordered as their floats are.
__device__ inline uint32_t to_key(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);  // makes -0 equal to 0
  return bits >> 31 ? ~bits : bits | 1U << 31;
}
__device__ inline float from_key(uint32_t key) { return __uint_as_float(key >> 31 ? key & ~(1U << 31) : ~key); }

struct Sum {
  template <typename T>
  __device__ T operator()(T left, T right) const {
    return left + right;
  }
};

struct Max {
  template <typename T>
  __device__ T operator()(T left, T right) const {
    return max(left, right);
  }
};

// Combines, in a fixed order, the values of each group of `width` lanes. The whole warp calls; all get the result.
template <typename T, typename Combine>
__device__ T warp_reduce(T value, Combine combine, int width = kWarpSize) {
  for (int distance = width / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(~0U, value, distance));
  }
  return value;
}

// The same over a block whose number of warps is a power of two.
template <typename T, typename Combine>
__device__ T block_reduce(T value, Combine combine) {
  __shared__ T of_warp[kWarpSize];
  const int warps = blockDim.x / kWarpSize;
  value = warp_reduce(value, combine);
  __syncthreads();  // the call before this one may still be reading
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return warp_reduce(of_warp[threadIdx.x & (warps - 1)], combine, warps);
}

}  // namespace stoker::cuda
