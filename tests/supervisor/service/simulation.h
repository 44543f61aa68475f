#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace stoker {

struct SimulationResult {
  std::string broken_promise;            // empty if all were kept
  std::map<std::string, int> successes;  // by command
  std::map<std::string, int> failures;
  std::map<int, int> phases;  // how many steps were taken in each
};

// Runs a worker's real controller and operations on simulated versions. Deaths, edits, requests and commands come at
// random, wherever a task waits. The controller's promises are checked after each step, and its results once the storm
// is over.
void simulate_controller(uint32_t seed, SimulationResult& result);

}  // namespace stoker
