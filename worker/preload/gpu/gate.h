#pragma once

#include <string_view>

// While a process's slabs are detached, a kernel that used one would fault, and that ends the process's use of the GPU.
// While the process is checkpointed, driver 580 crashes in a call that asks about a stream, as a thread of JAX does
// every few seconds. So the driver's calls of both kinds pass a gate, which is closed for that time.

namespace stoker {

// Waits until the gate is open, and keeps it so. A thread may hold only one.
class GatePass {
 public:
  GatePass();
  GatePass(GatePass&&) = delete;
  ~GatePass();
};

// Both are for one thread. Closing waits for the calls that have passed.
void close_gate();
void open_gate();

// Whether the driver's function of this name may reach GPU memory, or concerns a stream, an event or a context.
bool needs_gate(std::string_view name);
// A function that passes the gate and calls `function`, whose arguments must be integers and pointers.
void* behind_gate(void* function);

}  // namespace stoker
