#pragma once

#include <functional>

#include "base/clock.h"

namespace stoker {

// Runs `work` on a thread that nobody joins. It must own all that it uses, and throw nothing. It is an Error if no
// thread can be started: at a limit on processes, or while another thread is inside an exec.
void run_in_background(std::function<void()> work);

// The same for destructors, which cannot fail: work that gets no thread is done by the next thread that ends its own.
void clean_up_in_background(std::function<void()> work);

// Waits for all such threads, which must not be running when the process destroys its static objects. False if the
// deadline came first.
bool wait_for_background(Instant deadline);

}  // namespace stoker
