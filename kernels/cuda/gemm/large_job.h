#pragma once

#include <cuda.h>

#include <array>

#include "kernels/cuda/gemm/projection.h"

// What the large GEMM's kernel is told.
//
// A *tile* is what a cluster of two blocks computes at once: 128 rows in each block, of the same columns. Its weights
// come in two *halves*, of which each block fetches one for both. For SwiGLU those are the gate's and the up's. A
// *step* covers 128 bytes of each row. If the tiles are too few for the SMs, several clusters divide the steps of
// each, and each writes its *part* of the product.

namespace stoker::cuda::large {

inline constexpr std::array kTileColumns{128, 192, 224, 256};
inline constexpr int kClusterBlocks = 2;
inline constexpr int kBlockRows = 128;
inline constexpr int kTileRows = kClusterBlocks * kBlockRows;
inline constexpr int kStepBytes = 128;
inline constexpr int kComputeThreads = 256;
inline constexpr int kThreads = kComputeThreads + 128;  // registers are handed out by warpgroup

struct Job : Projection {
  CUtensorMap weight_map;  // coordinates: byte, row
  CUtensorMap input_map;   // likewise
  int steps;
  int splits;
  int row_tiles;
  int column_tiles;
  int output_columns;  // of each tile
  int half_distance;   // in rows of the weights

  constexpr int tiles() const { return row_tiles * column_tiles; }
};

// The kernel for one of kTileColumns, whose one parameter is a Job. Defined only in a build with CUTLASS.
const void* kernel_for(int columns, bool fp8);

}  // namespace stoker::cuda::large
