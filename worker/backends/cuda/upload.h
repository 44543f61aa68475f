#pragma once

#include <cstddef>
#include <cstdint>

#include "worker/backends/device.h"

namespace stoker::cuda {

// Device::upload(), to the current device. No pinned memory is left afterwards.
void upload(std::byte* to, uint64_t bytes, const FillFunction& fill);

}  // namespace stoker::cuda
