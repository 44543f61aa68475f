#pragma once

#include <cstddef>
#include <cstdint>

#include "ipc/cuda_driver.h"

namespace stoker::cuda {

// GPU memory that can be given back while its address, which graphs hold, stays reserved. A checkpoint copies every
// byte that a process has on the GPU, so what is not needed between steps should not be there.
class Scratch {
 public:
  // Starts without memory, on the current device.
  explicit Scratch(uint64_t bytes);
  Scratch(Scratch&&) = delete;
  ~Scratch();

  // Makes the memory present, if it is not. Its contents are then unspecified.
  void acquire();
  // No work that uses the memory may be in flight.
  void release();

  bool present() const { return present_; }
  std::byte* data() const { return reinterpret_cast<std::byte*>(address_); }

 private:
  cu::AllocationProperties properties_{.handle_types = 0};
  uint64_t bytes_ = 0;
  cu::Address address_ = 0;
  bool present_ = false;
};

}  // namespace stoker::cuda
