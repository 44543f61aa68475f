// A block multiplies all rows of the input by a few units of weights. One warp streams both through a ring in shared
// memory, and asks for the first weights before it waits for the kernel ahead. One or two warpgroups multiply, 64 rows
// each; the input passes through their registers, where it meets the norm's weights.
//
// Narrow blocks would each read the whole input, and L2 could not keep up. So the blocks of a cluster share wider units
// and divide the steps, and at the end they add their sums through each other's shared memory.

#include <cutlass/arch/reg_reconfig.h>

#include <array>
#include <cute/arch/cluster_sm90.hpp>

#include "kernels/cuda/gemm/medium_finish.cuh"
#include "kernels/cuda/gemm/medium_mma.cuh"
#include "kernels/cuda/gemm/medium_ring.cuh"

namespace stoker::cuda::medium {
namespace {

constexpr int kComputeRegisters = 232;
constexpr int kCopyRegisters = 40;
static_assert(kHeaderBytes + kMaxRows * sizeof(RowSums) <= 227 * 1024);

__device__ __forceinline__ uint32_t times(uint32_t left, uint32_t right) {
  const __nv_bfloat162 product =
      __hmul2(*reinterpret_cast<__nv_bfloat162*>(&left), *reinterpret_cast<__nv_bfloat162*>(&right));
  return *reinterpret_cast<const uint32_t*>(&product);
}

__device__ __forceinline__ void add_squares(uint32_t two, float& sum) {
  const float low = widen(two);
  const float high = __uint_as_float(two & 0xffff0000);
  sum = fmaf(low, low, fmaf(high, high, sum));
}

// One thread's part in a warpgroup that multiplies.
template <int kUnits, bool kFp8>
class Multiplier {
 public:
  __device__ __forceinline__ Multiplier(const Job& job, int warp) : job_(job), first_row_(warp * kWarpRows) {}

  // The inputs of two steps take turns in the registers, so that one is read while the other is multiplied.
  __device__ __forceinline__ void run(int steps, Header& header) {
    Fragments even;
    Fragments odd;
    start_step(header, even);
    int step = 1;
#pragma unroll 1
    for (; step + 1 < steps; step += 2) {
      follow_step(header, odd, even);
      follow_step(header, even, odd);
    }
    if (step < steps) follow_step(header, odd, even);
    sums_.finish();
  }

  // Without a cluster, each thread has a gate and its up whole, and need not pass them through shared memory.
  __device__ __forceinline__ void write_swiglu(int first_pair) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int row = first_row_ + lane_index() / 4 + 8 * which;
      const float scale = row_scale<false>(job_, row, warp_reduce(squares_[which], Sum{}, 4));
      Bf16* to =
          static_cast<Bf16*>(job_.output) + row * output_stride(job_.shape) + first_pair + 2 * (lane_index() % 4);
#pragma unroll
      for (int set = 0; set < 2 * kUnits; ++set) {
        const float2 gate = sums_.at(which, set / 2 * 4 + set % 2);
        const float2 up = sums_.at(which, set / 2 * 4 + set % 2 + 2);
        const __nv_bfloat162 two =
            __floats2bfloat162_rn(swiglu(scale * gate.x, scale * up.x), swiglu(scale * gate.y, scale * up.y));
        if (row < job_.shape.rows && first_pair + 8 * set < job_.pair_distance) {
          *reinterpret_cast<__nv_bfloat162*>(to + 8 * set) = two;
        }
      }
    }
  }

  __device__ __forceinline__ void store(RowSums* of_row) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int row = first_row_ + lane_index() / 4 + 8 * which;
      const float squares = warp_reduce(squares_[which], Sum{}, 4);
      if (row >= job_.shape.rows) continue;
      if (lane_index() % 4 == 0) of_row[row].squares = squares;
#pragma unroll
      for (int octet = 0; octet < sums_.kOctets; ++octet)
        of_row[row].place(octet, lane_index()) = sums_.at(which, octet);
    }
  }

 private:
  static constexpr int kPieceBytes = sizeof(uint4);

  __device__ __forceinline__ void start_step(Header& header, Fragments& input) {
    Barrier::wait(&header.filled[cursor_.stage], cursor_.phase);
    const uint32_t stage = shared_address(header.ring()) + cursor_.stage * job_.stage_bytes;
    // The warpgroup needs even a warp that has no rows. Zeros cost it the least power.
    const uint32_t row = stage + kUnits * kUnitBytes + (first_row_ + lane_index() % kWarpRows) * kStepBytes;
    input = load(first_row_ < job_.shape.rows ? row : shared_address(header.zeros));
    if (!kFp8 && job_.norm.weights != nullptr) {
      square(input);
      input = weigh(input, shared_address(header.norms[cursor_.stage]));
    }
    sums_.start(input, stage);
  }

  __device__ __forceinline__ void follow_step(Header& header, Fragments& input, Fragments& before) {
    uint64_t* emptied = &header.emptied[cursor_.stage];
    cursor_.advance(job_.stages);
    start_step(header, input);
    sums_.wait_for_previous(before);
    if (cute::elect_one_sync()) Barrier::arrive(emptied);
  }

  static __device__ __forceinline__ Fragments load(uint32_t row) {
    Fragments input;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      input.slices[slice] =
          load_fragments(row + ((2 * slice + lane_index() / kWarpRows) ^ lane_index() % 8) * kPieceBytes);
    }
    return input;
  }

  // Eight lanes name the same piece of the norm's weights, so that every row gets it.
  static __device__ __forceinline__ Fragments weigh(const Fragments& input, uint32_t norm) {
    const auto by = [](uint4 slice, uint32_t low, uint32_t high) {
      return uint4{times(slice.x, low), times(slice.y, low), times(slice.z, high), times(slice.w, high)};
    };
    Fragments weighed;
#pragma unroll
    for (int slice = 0; slice < kSlices; slice += 2) {
      const uint4 weights = load_fragments(norm + slice * kSliceBytes + lane_index() / 8 * kPieceBytes);
      weighed.slices[slice] = by(input.slices[slice], weights.x, weights.y);
      weighed.slices[slice + 1] = by(input.slices[slice + 1], weights.z, weights.w);
    }
    return weighed;
  }

  __device__ __forceinline__ void square(const Fragments& input) {
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      const uint4 slice = input.slices[i];
      add_squares(slice.x, squares_[0]);
      add_squares(slice.y, squares_[1]);
      add_squares(slice.z, squares_[0]);
      add_squares(slice.w, squares_[1]);
    }
  }

  const Job& job_;
  int first_row_;
  Cursor cursor_;
  Sums<kUnits, kFp8> sums_;
  float squares_[2] = {};
};

template <int kUnits, bool kFp8>
__device__ __forceinline__ void compute(const Job& job, const Share& share, Header& header, int warp) {
  auto* sums = reinterpret_cast<RowSums*>(header.ring());
  const bool direct = !kFp8 && job.splits == 1 && job.shape.finish == Finish::kSwiGlu;
  if (warp < share.warps) {
    Multiplier<kUnits, kFp8> multiplier(job, warp);
    multiplier.run(share.steps, header);
    wait_for_earlier_kernels();
    if (direct) {
      multiplier.write_swiglu(share.first_pair);
    } else {
      cutlass::arch::NamedBarrier::sync(share.warps * kWarpSize, 0);  // the sums take the ring's place
      multiplier.store(sums);
    }
  }
  if (direct) return;
  wait_for_earlier_kernels();
  __syncwarp();
  cute::cluster_arrive();
  finish_rows<kUnits, kFp8>(job, sums, share.first_pair, share.rank, [] { cute::cluster_wait(); });
  if (job.splits == 1) return;
  __syncwarp();
  cute::cluster_arrive_relaxed();  // the others may still be reading this block's sums
  cute::cluster_wait();
}

template <int kUnits, bool kFp8>
__global__ void __launch_bounds__(kThreads, 1) medium_kernel(const __grid_constant__ Job job) {
  extern __shared__ __align__(alignof(Header)) std::byte shared[];
  auto& header = *reinterpret_cast<Header*>(shared);
  const Share share(job);
  const int warp = __shfl_sync(~0U, threadIdx.x / kWarpSize, 0);
  if (threadIdx.x == kComputeThreads) {
    cute::prefetch_tma_descriptor(&job.weight_map);
    cute::prefetch_tma_descriptor(&job.input_map);
  }
  if (warp == 1) header.zeros[threadIdx.x % kWarpSize] = 0;
  if (threadIdx.x < job.stages) {
    Barrier::init(&header.filled[threadIdx.x], 1);
    Barrier::init(&header.emptied[threadIdx.x], share.warps);
    cutlass::arch::fence_view_async_shared();
  }
  __syncthreads();
  let_next_kernel_start();

  constexpr int kCopyWarp = kComputeThreads / kWarpSize;
  if (warp >= kCopyWarp) {
    cutlass::arch::warpgroup_reg_dealloc<kCopyRegisters>();
    if (warp == kCopyWarp && cute::elect_one_sync()) copy_steps<kUnits>(job, share, header);
  } else {
    cutlass::arch::warpgroup_reg_alloc<kComputeRegisters>();
    compute<kUnits, kFp8>(job, share, header, warp);
  }
}

template <bool kFp8, int... kIndex>
const void* pick(int units, std::integer_sequence<int, kIndex...>) {
  return std::array{reinterpret_cast<const void*>(medium_kernel<kIndex + 1, kFp8>)...}.at(units - 1);
}

}  // namespace

const void* kernel_for(int units, bool fp8) {
  constexpr auto kAll = std::make_integer_sequence<int, kMaxUnits>();
  return fp8 ? pick<true>(units, kAll) : pick<false>(units, kAll);
}

}  // namespace stoker::cuda::medium
