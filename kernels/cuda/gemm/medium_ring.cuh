#pragma once

// How the medium GEMM's weights and input get into shared memory.

#include "kernels/cuda/gemm/hopper.cuh"
#include "kernels/cuda/gemm/medium_job.h"
#include "kernels/cuda/support/device_math.cuh"
#include "kernels/cuda/support/launch.cuh"

namespace stoker::cuda::medium {

using namespace hopper;

struct alignas(1024) Header {
  std::byte norms[kMaxStages][kStepBytes];
  uint32_t zeros[kStepBytes / sizeof(uint32_t)];
  uint64_t filled[kMaxStages];
  uint64_t emptied[kMaxStages];

  __device__ std::byte* ring() { return reinterpret_cast<std::byte*>(this + 1); }
};
static_assert(sizeof(Header) == kHeaderBytes);

// This block's part of the job.
struct Share {
  __device__ explicit Share(const Job& job)
      : rank(blockIdx.x % job.splits),
        first_pair(blockIdx.x / job.splits * job.units * kUnitPairs),
        steps(ceil_div(job.steps - rank, job.splits)),
        warps(ceil_div(job.shape.rows, kWarpgroupWarps * kWarpRows) * kWarpgroupWarps) {}

  int rank;
  int first_pair;
  int steps;
  int warps;  // that multiply
};

// One thread calls it.
template <int kUnits>
__device__ __forceinline__ void copy_steps(const Job& job, const Share& share, Header& header) {
  const auto first_byte = [&](int step) { return (step * job.splits + share.rank) * kStepBytes; };
  const auto copy_weights = [&](int step, int stage) {
    const bool normed = job.norm.weights != nullptr;
    const int at = first_byte(step);
    Barrier::arrive_and_expect_tx(&header.filled[stage], job.stage_bytes + (normed ? kStepBytes : 0));
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const int pair = share.first_pair + unit * kUnitPairs;
      cute::SM90_TMA_LOAD_3D::copy(&job.weight_map, &header.filled[stage], kReadOnce,
                                   header.ring() + stage * job.stage_bytes + unit * kUnitBytes, at, job.offset_of(pair),
                                   2 * job.run_of(pair));
    }
    if (normed) {
      cute::SM90_BULK_COPY_G2S::copy(job.norm.weights + at / sizeof(Bf16), &header.filled[stage], header.norms[stage],
                                     kStepBytes);
    }
  };
  const auto copy_input = [&](int step, int stage) {
    cute::SM90_TMA_LOAD_2D::copy(&job.input_map, &header.filled[stage], kReadAgain,
                                 header.ring() + stage * job.stage_bytes + kUnits * kUnitBytes, first_byte(step), 0);
  };

  const int early_steps = min(share.steps, job.early_steps);
  for (int step = 0; step < early_steps; ++step) copy_weights(step, step);
  wait_for_earlier_kernels();
  Cursor cursor;
#pragma unroll 1
  for (int step = 0; step < share.steps; ++step, cursor.advance(job.stages)) {
    Barrier::wait(&header.emptied[cursor.stage], cursor.phase ^ 1);
    if (step >= early_steps) copy_weights(step, cursor.stage);
    copy_input(step, cursor.stage);
  }
}

}  // namespace stoker::cuda::medium
