#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "ipc/cuda_context.h"
#include "ipc/slab_protocol.h"

namespace stoker {

inline constexpr cu::Result kNotSupported = 801;

// Whether the worker has several ranks, which may share GPU memory. See kRanksVariable.
bool has_ranks();

// A process's slabs: its large allocations on the worker's GPUs, and whatever it shares with other ranks.
// Any thread may call. While the slabs are detached, the gate of gate.h is closed.
class SlabHeap {
 public:
  // Never destroyed, as the program's threads may outlive its destructors.
  static SlabHeap& of_this_process();

  // Nothing if the allocation is left to the driver: it is small, or for another GPU or context.
  std::optional<cu::Result> allocate(cu::Address* address, uint64_t bytes);
  // False unless allocate() or map_borrowed() gave the address.
  bool free(cu::Address address);
  void free_all(cu::Device device);
  bool contains(cu::Address address);

  // These throw an Error. share() gives each slab, after the GPU's work has ended.
  void share(bool keep_mapped, const std::function<void(Slab)>& give);
  void attach(const Slab& slab);
  void finish_attaching();

  // virtual_memory.cpp. These stand in for the driver's calls on virtual memory. The program's handles stay valid when
  // a slab is attached anew, though the driver's change.
  cu::Result create(cu::Allocation* handle, size_t bytes, const cu::AllocationProperties* properties, uint64_t flags);
  cu::Result import_handle(cu::Allocation* handle, void* shared, int type);
  cu::Result export_handle(void* shared, cu::Allocation handle, int type, uint64_t flags);
  cu::Result retain(cu::Allocation* handle, void* pointer);
  cu::Result release(cu::Allocation handle);
  cu::Result map(cu::Address address, size_t bytes, size_t offset, cu::Allocation handle, uint64_t flags);
  cu::Result unmap(cu::Address address, size_t bytes);
  cu::Result set_access(cu::Address address, size_t bytes, const cu::Access* access, size_t count);
  cu::Allocation drivers_handle(cu::Allocation handle);
  // Makes it ordinary memory, which the program may hand to anyone. False if it has been attached, and so cannot be.
  bool disown(cu::Allocation handle);

  // The rest is in shared_memory.cpp, and only for ranks.
  // Lets the current context's GPU reach what allocate() gives in that context. Throws an Error.
  void allow_peer(cu::Context owner);

  // For legacy IPC. A ticket stands for one allocation of one process, for ever. The last two throw an Error.
  std::optional<uint64_t> ticket_for(cu::Address address);
  Slab lend(uint64_t ticket);
  cu::Address map_borrowed(Slab slab);

  bool shares_memory();
  // Empty if a checkpoint that follows share() can be restored. Otherwise such as "uses multicast memory".
  std::string obstacle();
  void add_obstacle(const char* obstacle);
  void remove_obstacle(const char* obstacle);
  bool was_attached() const { return was_attached_; }

 private:
  // One allocation of the driver's, of which this holds one reference.
  struct Memory {
    bool is_slab() const { return from_heap || is_large || fd; }

    uint64_t bytes = 0;         // unknown if it is borrowed
    cu::Device gpu = -1;        // -1 if it is borrowed, or in the host's memory
    cu::Allocation handle = 0;  // the driver's; 0 while it is detached
    cu::Allocation name = 0;    // the program's handle, while it has references
    int references = 0;
    int mappings = 0;
    bool from_heap = false;
    bool is_large = false;  // virtual memory of the program's own that has been made a slab for its size
    bool imported = false;  // then the driver cannot export it
    bool borrowed = false;  // from another process
    bool lent = false;
    uint64_t ticket = 0;
    UniqueFd fd;  // of which all who share the memory have a copy
    const char* obstacle = nullptr;
  };

  struct Mapping {
    uint64_t memory = 0;
    uint64_t bytes = 0;
    uint64_t offset = 0;
    std::vector<cu::Access> access;
    cu::Device home = -1;  // if the addresses are this heap's: the GPU whose context was given them
  };

  using Mappings = std::map<cu::Address, Mapping>;

  std::optional<uint32_t> index_in_worker(cu::Device gpu);
  const PrimaryContext* active_context(cu::Device gpu);
  std::optional<cu::Device> current_gpu();
  cu::Address map_anywhere(Memory memory, cu::Device home);
  void map_again(cu::Address address, const Mapping& mapping) const;
  Mappings::iterator mapping_at(cu::Address address);
  // Gives the memory's key if that was the last use of a slab which the supervisor may hold.
  std::optional<uint64_t> forget(Mappings::iterator mapping);
  std::optional<uint64_t> release_if_unused(uint64_t key);

  // virtual_memory.cpp
  bool is_fit_for_a_slab(size_t bytes, const cu::AllocationProperties& properties);
  cu::Allocation add_reference(uint64_t key);
  cu::Allocation add_for_program(Memory memory);
  Memory* named(cu::Allocation handle);

  // shared_memory.cpp
  int descriptor_of(Memory& memory);
  bool program_holds_a_descriptor() const;

  std::mutex mutex_;
  bool detached_ = false;  // of the slab thread
  std::atomic<bool> was_attached_ = false;
  std::vector<std::optional<uint32_t>> indexes_;  // among the worker's GPUs, by the process's own numbers
  std::map<cu::Device, PrimaryContext> contexts_;
  std::map<uint64_t, Memory> memories_;  // by Slab::address
  Mappings mappings_;
  uint64_t last_key_ = 0;
  std::map<cu::Allocation, uint64_t> names_;
  std::set<std::pair<cu::Device, cu::Device>> peers_;  // the first may reach the second's memory
  std::multiset<std::string_view> obstacles_;
};

// A copy with a high number. Ranks hold hundreds, which must not use up the program's limit, or what select() can name.
UniqueFd keep_descriptor(int fd);

// slab_thread.cpp
void start_slab_thread();  // unless this process has it
// Runs `converse` for each SlabCall, on a new thread of that name, whose id it gives.
pid_t start_answering(const char* name, void (*converse)(UniqueFd socket));
// A process that exits with 0, as a server's recycled child does, has not died.
void note_exit(int status);
// Returns once the supervisor holds no descriptor of it.
void report_freed_slab(std::optional<uint64_t> address);

}  // namespace stoker
