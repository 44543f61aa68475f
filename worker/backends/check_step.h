#pragma once

#include <span>

#include "worker/backends/backend.h"

namespace stoker {

// Throws an Error if a step exceeds the limits, or names a token, page or earlier sample that does not exist.
// A wrong index would corrupt KV pages that other processes share.
void check_step(std::span<const BatchEntry> batch, const Architecture& architecture, const BackendLimits& limits,
                int32_t max_pages, int previous_samples);

// The mask of an entry's sample, or nothing if it has none. Throws an Error if its size is wrong.
std::span<const uint32_t> checked_mask(const BatchEntry& entry, int vocab);

// How many of the entries ask for a sample.
int count_samples(std::span<const BatchEntry> batch);

}  // namespace stoker
