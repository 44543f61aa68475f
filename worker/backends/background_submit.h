#pragma once

#include <memory>

#include "worker/backends/backend.h"

namespace stoker {

// The same back end, with each step submitted by another thread, so that the caller is free during a prefill step's
// hundreds of launches. ready() is false until they are done, and every other call waits for them. An Error of that
// thread is thrown by the next call. `backend` is never in two calls at once.
std::unique_ptr<Backend> submit_in_background(std::unique_ptr<Backend> backend);

}  // namespace stoker
