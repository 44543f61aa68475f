#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <string_view>

#include "worker/backends/backend.h"

namespace stoker {

// The back ends of an instance. Where there are two, they work at the same time on the same regions, and nothing
// orders the steps of one with those of the other but collecting them.
struct Lanes {
  std::unique_ptr<Backend> main;
  std::unique_ptr<Backend> prefill;  // may be null; if it is not, `main` has only decode_lane_limits()

  // Backend::warm_up() for each. One tuning holds the entries of both.
  std::string warm_up(const BackendMemory& memory, int32_t scratch_page, std::string_view tuning) const {
    const std::string used = main->warm_up(memory, scratch_page, tuning);
    return prefill ? prefill->warm_up(memory, scratch_page, used) : used;
  }

  void synchronize() const {
    main->synchronize();
    if (prefill) prefill->synchronize();
  }
};

// For steps that have one token of each sequence.
constexpr BackendLimits decode_lane_limits(BackendLimits limits) {
  limits.max_step_tokens = std::min(limits.max_step_tokens, limits.max_sequences);
  return limits;
}

}  // namespace stoker
