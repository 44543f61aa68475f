#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/clock.h"

namespace stoker {

// Counts durations by the bucket that they fall in.
struct Histogram {
  static constexpr std::array kBoundsSeconds{0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25,
                                             0.5,   1.0,    2.5,   5.0,  10.0,  30.0, 60.0};

  void add(Duration duration) {
    const double seconds = to_ms(duration) / 1000;
    ++counts.at(std::ranges::lower_bound(kBoundsSeconds, seconds) - kBoundsSeconds.begin());
    sum_seconds += seconds;
  }

  std::array<uint64_t, kBoundsSeconds.size() + 1> counts{};  // the last is above every bound
  double sum_seconds = 0;
};

struct Latencies {
  Histogram first_token;
  Histogram token_gap;
};

}  // namespace stoker
