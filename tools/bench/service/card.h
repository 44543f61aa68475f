#pragma once

#include "tools/bench/service/lab.h"

// What the subject's GPU holds, and what it can do.

namespace stoker::bench {

// Once it has stopped changing: a process that has just ended gives its memory back a little later. 0 on the CPU.
Task<uint64_t> steady_free_bytes(const Lab& lab);

// Freed memory counts as free before the driver has zeroed it, which takes bandwidth and a copy engine. Nothing shows
// when it has ended, so this waits three times as long as a whole H200 needs.
Task<> wait_for_zeroing(const Lab& lab);

struct CopyRates {
  double within_gb_per_s = 0;  // bytes read plus written
  double pinned_gb_per_s = 0;  // from the host
};

// Ends the lab's server first, so that the card does nothing else.
Task<CopyRates> measure_copy_rates(Lab& lab);

}  // namespace stoker::bench
