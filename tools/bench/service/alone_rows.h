#pragma once

#include "tools/bench/service/lab.h"

// The rows in which a command runs without Stoker, for comparison.

namespace stoker::bench {

RowPlan alone_row();
Task<> measure_own_sleep(Lab& lab, Row& row);

}  // namespace stoker::bench
