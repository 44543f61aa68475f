#pragma once

#include <string>
#include <vector>

#include "tools/bench/kernels/measure.h"

// Each checks its kernels against the reference, and then times them, on the current GPU.

namespace stoker::bench {

std::vector<Result> measure_prefill(const cuda::Stream& stream);
std::vector<Result> measure_chunks(const cuda::Stream& stream);
std::vector<Result> measure_decode(const cuda::Stream& stream);
std::vector<Result> measure_gemm(const cuda::Stream& stream);

// Whole decode steps of one sequence, which only the back end's tests check.
std::vector<Result> measure_step(const std::string& shape);

}  // namespace stoker::bench
