#pragma once

#include "tools/bench/service/lab.h"

// What a lone stream of the built-in engine sees.

namespace stoker::bench {

// Kills the serving instance in mid-stream, at each context length.
Task<> measure_killed_stream(Lab& lab, Row& row, Route route);

// The undisturbed rate at the first context length, and how much of the card's bandwidth that uses.
Task<> measure_kills_under_load(Lab& lab, Row& row);
Task<> measure_decode(Lab& lab, Row& row);

// The stream's gaps while long prompts arrive one after another, and how fast those are read.
Task<> measure_long_prompts(Lab& lab, Row& row);

}  // namespace stoker::bench
