#pragma once

#include <cuda.h>

#include "kernels/cuda/gemm/projection.h"

// What the medium GEMM's kernel is told, and how it lays out shared memory.
//
// A *unit* is 16 pairs of weight rows: the first of each pair, and then the second. Both values that a finish combines
// (gate and up, or the two that RoPE rotates) thus fall in one block. A *step* covers 128 bytes of each row, and a
// *stage* of the ring holds one step of the block's units, and then of the input.

namespace stoker::cuda::medium {

inline constexpr int kUnitPairs = 16;
inline constexpr int kUnitColumns = 2 * kUnitPairs;
inline constexpr int kMaxUnits = 8;
inline constexpr int kMaxRows = 128;
inline constexpr int kWarpRows = 16;
inline constexpr int kStepBytes = 128;
inline constexpr int kUnitBytes = kUnitColumns * kStepBytes;
inline constexpr int kMaxStages = 13;
inline constexpr int kHeaderBytes = 2048;  // before the ring: its barriers, and each stage's weights of the norm
inline constexpr int kComputeThreads = 256;
inline constexpr int kThreads = kComputeThreads + 128;  // registers are handed out by warpgroup

struct Job : Projection {
  CUtensorMap weight_map;  // coordinates: byte, pair within a run of `pair_distance`, which half of which run
  CUtensorMap input_map;   // byte, row
  int pair_distance;       // between the two weight rows of a pair
  int run_shift;           // see run_of()
  int units;               // of each block
  int splits;              // the blocks of a cluster, which take the steps of the same units in turn
  int steps;               // of a whole row
  int stages;
  int stage_bytes;
  int early_steps;  // whose weights are asked for before the input is ready

  // Pairs come in runs of `pair_distance`; for RoPE, a run is a head.
  constexpr int run_of(int pair) const { return pair >> run_shift; }
  constexpr int offset_of(int pair) const { return pair - run_of(pair) * pair_distance; }
};

// The kernel, whose one parameter is a Job. Defined only in a build with CUTLASS.
const void* kernel_for(int units, bool fp8);

}  // namespace stoker::cuda::medium
