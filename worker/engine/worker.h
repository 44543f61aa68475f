#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>

#include "worker/sdk/c/stoker.h"

namespace stoker {

// A region of a WorkerLibrary, valid for as long as that is.
class WorkerRegion {
 public:
  explicit WorkerRegion(stoker_region* region) : region_(region) {}

  stoker_region* get() const { return region_; }
  bool must_fill() const { return stoker_region_must_fill(region_); }
  std::byte* data() const { return static_cast<std::byte*>(stoker_region_data(region_)); }
  uint64_t bytes() const { return stoker_region_size(region_); }

 private:
  stoker_region* region_;
};

// The worker library, with an Error in place of each status. worker/sdk/c/stoker.h describes the calls.
class WorkerLibrary {
 public:
  WorkerLibrary();

  bool supervised() const { return stoker_supervised(worker_.get()); }
  int fd() const { return stoker_fd(worker_.get()); }

  WorkerRegion open(const stoker_region_options& options);
  void commit(const WorkerRegion& region);
  void warm();
  stoker_event poll();
  void suspend();

  // Reports the fault and ends the process without unwinding, which could hang on a broken device.
  [[noreturn]] void exit_with_fault(stoker_fault_kind kind, const std::exception& error);

 private:
  std::unique_ptr<stoker_worker, decltype(&stoker_disconnect)> worker_;
};

}  // namespace stoker
