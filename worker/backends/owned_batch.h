#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "worker/backends/backend.h"

namespace stoker {

// A batch with its own copy of all that its entries point to.
class OwnedBatch {
 public:
  explicit OwnedBatch(std::span<const BatchEntry> batch) : entries_(batch.begin(), batch.end()) {
    for (BatchEntry& entry : entries_) {
      entry.tokens = numbers_.emplace_back(entry.tokens.begin(), entry.tokens.end());
      entry.pages = numbers_.emplace_back(entry.pages.begin(), entry.pages.end());
      entry.adjustments = adjustments_.emplace_back(entry.adjustments.begin(), entry.adjustments.end());
      entry.scored = numbers_.emplace_back(entry.scored.begin(), entry.scored.end());
      if (!entry.mask) continue;
      const std::span<const uint32_t> mask = entry.mask();
      entry.mask = [own = std::span<const uint32_t>(masks_.emplace_back(mask.begin(), mask.end()))] { return own; };
    }
  }

  // A copy's entries would point into the original.
  OwnedBatch(const OwnedBatch&) = delete;
  OwnedBatch& operator=(const OwnedBatch&) = delete;
  OwnedBatch(OwnedBatch&&) = default;
  OwnedBatch& operator=(OwnedBatch&&) = default;
  ~OwnedBatch() = default;

  std::span<const BatchEntry> entries() const { return entries_; }

 private:
  std::vector<BatchEntry> entries_;
  std::vector<std::vector<int32_t>> numbers_;
  std::vector<std::vector<LogitAdjustment>> adjustments_;
  std::vector<std::vector<uint32_t>> masks_;
};

}  // namespace stoker
