#pragma once

#include "tools/bench/service/lab.h"

namespace stoker::bench {

// The usual way to snapshot a GPU process: the driver checkpoints all of it, weights included, and CRIU dumps it. Each
// run restores that image, with no check of its integrity, and is timed to the first token.
Task<> measure_plain_restore(Lab& lab, Row& row);

}  // namespace stoker::bench
