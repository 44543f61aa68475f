#pragma once

#include <vector>

#include "tools/bench/service/lab.h"

namespace stoker::bench {

// Measures those of `plans` that the options choose, in a scratch folder under the state folder. A row that fails or
// is interrupted by a signal says so, and no process or file is left behind. Throws an Error if it cannot begin.
Report run_session(const Options& options, const std::vector<RowPlan>& plans);

}  // namespace stoker::bench
