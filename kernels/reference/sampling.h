#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/common/sampling.h"

// The steps of kernels/common/sampling.h, one after another, by sorting the whole vocabulary and in double.

namespace stoker::reference {

// Each token's score in the last step: minus infinity if it was dropped, and with temperature 0 its adjusted logit.
// A kernel that works in float may pick another token than sample() only where these scores nearly tie.
std::vector<double> sampling_scores(std::span<const float> logits, const SamplingParams& params,
                                    std::span<const LogitAdjustment> adjustments, int32_t position,
                                    std::span<const uint32_t> mask = {});

// `position` is that of the last input token. If any logit is not finite, gives token 0 with a NaN log-probability.
Sample sample(std::span<const float> logits, const SamplingParams& params, std::span<const LogitAdjustment> adjustments,
              int32_t position, std::span<const uint32_t> mask = {});

// The Sample that sample() would give if it chose `token`.
Sample score(std::span<const float> logits, int32_t token, int32_t top_logprobs);

}  // namespace stoker::reference
