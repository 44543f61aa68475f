#pragma once

#include "kernels/cuda/attention/params.h"

namespace stoker::attention {

// For prefill, which reads bf16 alone: copies the batch's FP8 pages of one layer to the cache's `widened` pages. Page i
// of sequence s becomes page s * pages + i.
void widen_pages(const Params& params, int pages, cudaStream_t stream);

}  // namespace stoker::attention
