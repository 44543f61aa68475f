// The SlabHeap follows a program's own use of virtual memory. A large allocation becomes a slab, as JAX's pool does.
// Among ranks, so does each one that is exported or imported, as NCCL's buffers are.

#include <algorithm>
#include <span>

#include "base/units.h"
#include "worker/preload/gpu/gate.h"
#include "worker/preload/gpu/slab_heap.h"

namespace stoker {

// PyTorch's expandable segments come in pieces of 20 MiB, thousands of which would take seconds to attach.
bool SlabHeap::is_fit_for_a_slab(size_t bytes, const cu::AllocationProperties& properties) {
  constexpr uint64_t kLeastBytes = 32 * kMiB;
  const cu::Location& location = properties.location;
  const bool is_plain = properties.type == cu::kPinned && properties.compression == 0 && properties.usage == 0;
  const std::scoped_lock lock(mutex_);
  try {
    return bytes >= kLeastBytes && is_plain && location.type == cu::kOnDevice && index_in_worker(location.id) &&
           active_context(location.id) != nullptr;
  } catch (const Error&) {
    return false;
  }
}

// The program gets the driver's own handle, unless it still has that number for a slab that was attached anew.
cu::Allocation SlabHeap::add_reference(uint64_t key) {
  Memory& memory = memories_.at(key);
  if (memory.references++ > 0) return memory.name;
  memory.name = memory.handle;
  while (!names_.emplace(memory.name, key).second) ++memory.name;
  return memory.name;
}

cu::Allocation SlabHeap::add_for_program(Memory memory) {
  index_in_worker(memory.gpu);
  if (has_ranks()) start_slab_thread();
  memories_[++last_key_] = std::move(memory);
  return add_reference(last_key_);
}

SlabHeap::Memory* SlabHeap::named(cu::Allocation handle) {
  const auto found = names_.find(handle);
  return found != names_.end() ? &memories_.at(found->second) : nullptr;
}

cu::Allocation SlabHeap::drivers_handle(cu::Allocation handle) {
  const std::scoped_lock lock(mutex_);
  const Memory* memory = named(handle);
  return memory != nullptr ? memory->handle : handle;
}

cu::Result SlabHeap::create(cu::Allocation* handle, size_t bytes, const cu::AllocationProperties* properties,
                            uint64_t flags) {
  const GatePass pass;
  if (properties == nullptr) return cu::kInvalidValue;
  cu::AllocationProperties exportable = *properties;
  exportable.handle_types |= cu::kPosixDescriptor;
  const bool is_large = is_fit_for_a_slab(bytes, *properties);
  if (const cu::Result result = cu::allocate.attempt(handle, bytes, is_large ? &exportable : properties, flags))
    return result;
  const std::scoped_lock lock(mutex_);
  const cu::Location& location = properties->location;
  *handle = add_for_program({.bytes = bytes,
                             .gpu = location.type == cu::kOnDevice ? location.id : -1,
                             .handle = *handle,
                             .is_large = is_large});
  return cu::kSuccess;
}

cu::Result SlabHeap::import_handle(cu::Allocation* handle, void* shared, int type) {
  const GatePass pass;
  if (const cu::Result result = cu::import_allocation.attempt(handle, shared, type)) return result;
  Memory memory{.handle = *handle, .imported = true, .borrowed = has_ranks()};
  if (memory.borrowed) memory.obstacle = "has imported GPU memory without a descriptor that Stoker could keep";
  try {
    if (memory.borrowed && type == cu::kPosixDescriptor)
      memory.fd = keep_descriptor(static_cast<int>(reinterpret_cast<intptr_t>(shared)));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the obstacle stays
  }
  if (memory.fd) memory.obstacle = nullptr;
  const std::scoped_lock lock(mutex_);
  *handle = add_for_program(std::move(memory));
  return cu::kSuccess;
}

cu::Result SlabHeap::export_handle(void* shared, cu::Allocation handle, int type, uint64_t flags) {
  const GatePass pass;
  const std::scoped_lock lock(mutex_);
  Memory* memory = named(handle);
  if (has_ranks() && memory != nullptr && shared != nullptr && type == cu::kPosixDescriptor &&
      index_in_worker(memory->gpu)) {
    try {
      *static_cast<int*>(shared) = duplicate(descriptor_of(*memory)).release();
      return cu::kSuccess;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the driver gives its reason below
    }
  }
  const cu::Result result = cu::export_allocation.attempt(shared, memory ? memory->handle : handle, type, flags);
  if (has_ranks() && result == cu::kSuccess && memory != nullptr)
    memory->obstacle = "shares memory that is not on the worker's GPUs, or shares it by a fabric handle";
  return result;
}

cu::Result SlabHeap::retain(cu::Allocation* handle, void* pointer) {
  const GatePass pass;
  const std::scoped_lock lock(mutex_);
  const auto found = mapping_at(reinterpret_cast<cu::Address>(pointer));
  if (found == mappings_.end() || handle == nullptr) return cu::retain_allocation_at.attempt(handle, pointer);
  *handle = add_reference(found->second.memory);
  return cu::kSuccess;
}

cu::Result SlabHeap::release(cu::Allocation handle) {
  std::optional<uint64_t> freed;
  {
    const GatePass pass;
    const std::scoped_lock lock(mutex_);
    Memory* memory = named(handle);
    if (memory == nullptr) return cu::release_allocation.attempt(handle);
    if (--memory->references == 0) freed = release_if_unused(names_.extract(handle).mapped());
  }
  report_freed_slab(freed);
  return cu::kSuccess;
}

cu::Result SlabHeap::map(cu::Address address, size_t bytes, size_t offset, cu::Allocation handle, uint64_t flags) {
  const GatePass pass;
  const std::scoped_lock lock(mutex_);
  Memory* memory = named(handle);
  const cu::Result result = cu::map.attempt(address, bytes, offset, memory ? memory->handle : handle, flags);
  if (result != cu::kSuccess || memory == nullptr) return result;
  ++memory->mappings;
  mappings_[address] = {names_.at(handle), bytes, offset};
  return cu::kSuccess;
}

// This call and the next may span several mappings.
cu::Result SlabHeap::unmap(cu::Address address, size_t bytes) {
  std::vector<std::optional<uint64_t>> freed;
  {
    const GatePass pass;
    const std::scoped_lock lock(mutex_);
    if (const cu::Result result = cu::unmap.attempt(address, bytes)) return result;
    for (auto each = mappings_.lower_bound(address); each != mappings_.end() && each->first < address + bytes;)
      freed.push_back(forget(each++));
  }
  std::ranges::for_each(freed, report_freed_slab);
  return cu::kSuccess;
}

cu::Result SlabHeap::set_access(cu::Address address, size_t bytes, const cu::Access* access, size_t count) {
  const GatePass pass;
  const std::scoped_lock lock(mutex_);
  if (const cu::Result result = cu::set_access.attempt(address, bytes, access, count)) return result;
  for (auto each = mappings_.lower_bound(address); each != mappings_.end() && each->first < address + bytes; ++each) {
    for (const cu::Access& given : std::span(access, count)) {
      std::erase_if(each->second.access, [&given](const cu::Access& old) {
        return old.location.type == given.location.type && old.location.id == given.location.id;
      });
      if (given.flags != 0) each->second.access.push_back(given);
    }
  }
  return cu::kSuccess;
}

bool SlabHeap::disown(cu::Allocation handle) {
  std::optional<uint64_t> key;
  {
    const GatePass pass;
    const std::scoped_lock lock(mutex_);
    Memory* memory = named(handle);
    if (memory == nullptr || !memory->is_slab()) return true;
    if (memory->imported || memory->from_heap) return false;
    memory->is_large = false;
    key = names_.at(handle);
  }
  report_freed_slab(key);
  return true;
}

}  // namespace stoker
