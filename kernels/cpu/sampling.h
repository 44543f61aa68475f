#pragma once

#include <cstdint>
#include <span>

#include "kernels/common/sampling.h"

namespace stoker::cpu {

// Samples as kernels/common/sampling.h defines. `position` is that of the last input token.
Sample sample(std::span<const float> logits, const SamplingParams& params, std::span<const LogitAdjustment> adjustments,
              int32_t position, std::span<const uint32_t> mask = {});

// The Sample that sample() would give if it chose `token`.
Sample score(std::span<const float> logits, int32_t token, int32_t top_logprobs);

}  // namespace stoker::cpu
