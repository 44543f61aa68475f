#pragma once

#include <string>
#include <vector>

#include "kernels/cuda/gemm/tuning.h"
#include "tools/tune/search.h"

namespace stoker::tune {

struct Report {
  std::string file;
  Objective objective = Objective::kLatency;
  std::vector<Findings> lanes;
};

// `saved`, with the best methods in place of its own.
cuda::Tuning improved(cuda::Tuning saved, const Report& report);

std::string as_text(const Report& report);
std::string as_json(const Report& report, const cuda::TuningKey& key);

}  // namespace stoker::tune
