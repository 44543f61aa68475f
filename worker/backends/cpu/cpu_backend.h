#pragma once

#include <memory>

#include "worker/backends/backend.h"

namespace stoker {

// A token's logits, keys and values have the same bits whatever the chunks, the batch and the number of threads.
// A step runs when it is collected, so submitting the next step early does not delay this one's tokens.
std::unique_ptr<Backend> make_cpu_backend(const Architecture& architecture, const BackendLimits& limits, int threads);

}  // namespace stoker
