#pragma once

#include <cstdint>
#include <optional>

#include "supervisor/async/job.h"
#include "supervisor/snapshot/store.h"

namespace stoker {

// Measures the snapshot store for the metrics, one measurement at a time and off the loop.
class StoreSize {
 public:
  struct Size {
    size_t snapshots = 0;
    uint64_t bytes = 0;
  };

  explicit StoreSize(SnapshotStore store) : store_(std::move(store)) {}

  // If the disk takes longer than a second, it gives the measurement before. Nothing if the store cannot be read.
  Task<std::optional<Size>> measure();

 private:
  Task<> refresh();

  SnapshotStore store_;
  std::optional<Size> size_;
  Condition measured_;
  Job measuring_;
};

}  // namespace stoker
