#include "worker/backends/cuda/scratch.h"

#include "base/error.h"
#include "base/units.h"
#include "kernels/cuda/support/runtime.h"

namespace stoker::cuda {

Scratch::Scratch(uint64_t bytes) {
  check(cudaGetDevice(&properties_.location.id), "find the current GPU");
  size_t granularity = 0;
  cu::granularity(&granularity, &properties_, cu::kMinimumGranularity);
  bytes_ = round_up(bytes, granularity);
  cu::reserve_addresses(&address_, bytes_, 0, 0, 0);
}

Scratch::~Scratch() {
  if (present_) {
    cu::synchronize.attempt();
    cu::unmap.attempt(address_, bytes_);
  }
  cu::free_addresses.attempt(address_, bytes_);
}

void Scratch::acquire() {
  if (present_) return;
  cu::Allocation allocation = 0;
  cu::Result result = cu::allocate.attempt(&allocation, bytes_, &properties_, 0);
  if (result == cu::kSuccess) {
    result = cu::map.attempt(address_, bytes_, 0, allocation, 0);
    cu::release_allocation(allocation);  // the mapping keeps it alive
  }
  if (result != cu::kSuccess) {
    fail("cannot allocate {} of GPU memory for activations: {}; lower kv_cache or max_step_tokens",
         format_bytes(bytes_), cu::describe(result));
  }
  present_ = true;
  const cu::Access access{.location = properties_.location, .flags = cu::kReadWrite};
  cu::set_access(address_, bytes_, &access, 1);
}

void Scratch::release() {
  if (!present_) return;
  cu::unmap(address_, bytes_);
  present_ = false;
}

}  // namespace stoker::cuda
