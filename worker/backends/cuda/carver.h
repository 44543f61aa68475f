#pragma once

#include <cstddef>
#include <cstdint>

#include "base/units.h"

namespace stoker::cuda {

// Lays arrays one after another in a block of memory. With a null block it only measures.
class Carver {
 public:
  Carver(std::byte* block, size_t alignment) : start_(reinterpret_cast<uintptr_t>(block)), alignment_(alignment) {}

  template <typename T>
  T* take(size_t count) {
    const size_t offset = round_up(used_bytes_, alignment_);
    used_bytes_ = offset + count * sizeof(T);
    return reinterpret_cast<T*>(start_ + offset);
  }

  size_t used_bytes() const { return used_bytes_; }

 private:
  uintptr_t start_;
  size_t alignment_;
  size_t used_bytes_ = 0;
};

}  // namespace stoker::cuda
