#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "kernels/common/bf16.h"
#include "kernels/common/fp8.h"
#include "kernels/common/kv_layout.h"

// Between the bytes of a KV cache of either kind and the bf16 that the reference works on.

namespace stoker::testing {

inline std::vector<std::byte> as_cache(std::span<const Bf16> values, const KvLayout& layout) {
  if (!layout.fp8) return {std::as_bytes(values).begin(), std::as_bytes(values).end()};
  std::vector<std::byte> cache(values.size());
  std::ranges::transform(values, cache.begin(), [](Bf16 value) { return std::byte{to_fp8(to_float(value)).bits}; });
  return cache;
}

inline std::vector<Bf16> from_cache(std::span<const std::byte> cache, const KvLayout& layout) {
  std::vector<Bf16> values(cache.size() / layout.element_bytes());
  if (layout.fp8) {
    std::ranges::transform(cache, values.begin(),
                           [](std::byte bits) { return to_bf16(widen_fp8({std::to_integer<uint8_t>(bits)})); });
  } else {
    std::ranges::copy(cache, std::as_writable_bytes(std::span(values)).begin());
  }
  return values;
}

}  // namespace stoker::testing
