#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>

#include "ipc/cuda_context.h"
#include "ipc/slab_protocol.h"

namespace stoker {

// A process's large allocations on its first GPU. Each is one slab: exportable memory behind addresses of its own.
// Any thread may call. While the slabs are detached, the gate of gate.h is closed.
class SlabHeap {
 public:
  // Never destroyed, as the program's threads may outlive its destructors.
  static SlabHeap& of_this_process();

  // Nothing if the allocation is left to the driver: it is small, or for another GPU or context.
  std::optional<cu::Result> allocate(cu::Address* address, uint64_t bytes);
  // False if the address is not that of a slab.
  bool free(cu::Address address);
  void free_all();
  bool contains(cu::Address address);

  // These throw an Error. share() gives each slab, after the GPU's work has ended.
  void share(bool keep_mapped, const std::function<void(Slab)>& give);
  void attach(const Slab& slab);
  void finish_attaching();

 private:
  struct Allocation {
    uint64_t bytes = 0;
    cu::Allocation handle = 0;  // 0 while it is detached
    bool imported = false;
  };

  bool in_primary_context();
  void map(cu::Address address, const Allocation& allocation) const;

  std::mutex mutex_;
  bool detached_ = false;  // of the slab thread
  std::optional<PrimaryContext> context_;
  cu::AllocationProperties properties_;
  std::map<cu::Address, Allocation> allocations_;
};

// slab_thread.cpp
void start_slab_thread();  // unless this process has it
// A process that exits with 0, as a server's recycled child does, has not died.
void note_exit(int status);
// Returns once the supervisor holds no descriptor of it.
void report_freed_slab(cu::Address address);

}  // namespace stoker
