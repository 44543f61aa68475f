#pragma once

#include <array>
#include <optional>

#include "ipc/cuda_driver.h"

// The driver makes no IPC handle for a slab, and cannot open one of its own at a given address. So ranks get handles of
// this library's, for which the owner's process lends the slab's descriptor. Each function gives nothing if the memory
// or handle is not of that kind, and is left to the driver.

namespace stoker {

struct IpcHandle {
  std::array<char, 64> bytes;
};

std::optional<cu::Result> make_ipc_handle(IpcHandle* handle, cu::Address address);
std::optional<cu::Result> open_ipc_handle(cu::Address* address, const IpcHandle& handle);
std::optional<cu::Result> close_ipc_handle(cu::Address address);

}  // namespace stoker
