#pragma once

#include <memory>

#include "worker/backends/device.h"

namespace stoker::cuda {

// Makes the GPU's primary context current on this thread, and as small as it can be. Throws a bad-input Error if there
// is no such GPU, or if it is older than Ampere.
std::unique_ptr<Device> open_gpu(int index);

}  // namespace stoker::cuda
