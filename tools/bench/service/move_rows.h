#pragma once

#include "tools/bench/service/lab.h"

// Workers that leave their device, and come back or go to another.

namespace stoker::bench {

// Parks the worker, and wakes it by a request.
Task<> measure_wake(Lab& lab, Row& row);

// Asks two workers in turn, of which the device holds one.
Task<> measure_swap(Lab& lab, Row& row);

// Moves the worker to and fro under running streams.
Task<> measure_migration(Lab& lab, Row& row);

}  // namespace stoker::bench
