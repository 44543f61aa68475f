#pragma once

#include <cuda.h>

#include "kernels/cuda/attention/params.h"

// The tensor maps through which Hopper's copy engine reads queries and pages. Both deliver panels: rows of
// kPanelColumns values, 128 bytes, in the 128-byte swizzle that wgmma reads.

namespace stoker::attention {

inline constexpr int kPanelColumns = 64;

// Coordinates: column, head, row of the batch. A copy brings `group` heads of each of `tile_tokens` tokens.
CUtensorMap map_queries(const Params& params, int tile_tokens);

// Coordinates: column, token, first row within the page, page. A copy brings kPageTokens rows.
//
// The token and the first row both step by one row, but only the token is bounded by kPageTokens. So a copy from token
// n and first row r - n brings kPageTokens - n rows from row r on, and then zeros in place of the slots past the end
// of a sequence, which it does not read.
CUtensorMap map_pages(const PagedCache& cache);

}  // namespace stoker::attention
