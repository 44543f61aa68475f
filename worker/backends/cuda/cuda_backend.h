#pragma once

#include <memory>

#include "worker/backends/backend.h"

namespace stoker::cuda {

// Throws a bad-input Error if the kernels cannot run it on the current device.
void check_architecture(const Architecture& architecture);

// On the current device, after check_architecture().
// synchronize() gives back the memory of the activations, so logits() must come before it.
std::unique_ptr<Backend> make_cuda_backend(const Architecture& architecture, const BackendLimits& limits);

}  // namespace stoker::cuda
