#pragma once

#include <string>
#include <vector>

#include "tools/bench/kernels/measure.h"

namespace stoker::bench {

struct KernelReport {
  std::string gpu;
  double copy_gb_per_s = 0;     // bytes read plus written, in the same run
  double pinned_gb_per_s = 0;   // from pinned host memory
  std::vector<Result> results;  // those of a kind are adjacent
};

std::string as_table(const KernelReport& report);
std::string as_json(const KernelReport& report);

// Fills in each result's peers from the output of peers.py, whose input is as_json().
void add_peers(KernelReport& report, const std::string& peers_output);

}  // namespace stoker::bench
