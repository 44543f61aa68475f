#pragma once

// The block of the grouped GEMM in CUDA Tile C++, which two compilers must agree on.

namespace stoker::cuda::grouped {

inline constexpr int kTileRows = 16;
inline constexpr int kTileColumns = 128;

}  // namespace stoker::cuda::grouped
