#pragma once

#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "base/format.h"
#include "ipc/worker_protocol.h"
#include "supervisor/driver/gpu.h"

namespace stoker {

// A device that a worker can be on.
struct Place {
  std::string name() const { return gpu ? formatted("cuda:{}", gpu->index) : cpu; }
  std::string gpu_uuid() const { return gpu ? gpu->uuid : ""; }
  // As the `device` key spells it. Unlike the name, it stays the same when another GPU disappears.
  std::string key() const { return gpu ? gpu->uuid : cpu; }
  // Whether the same kernels run on both.
  bool same_type(const Place& other) const {
    return gpu && other.gpu ? gpu->name == other.gpu->name : !gpu && !other.gpu;
  }
  // A program on a GPU may have regions in host memory too, which stay where they are.
  bool holds(const RegionHandle& region) const { return !gpu || region.device != "cpu"; }

  std::optional<Gpu> gpu;
  std::string cpu = "cpu";  // or "cpu:N"
};

// Those of one worker, in the order in which its program numbers them. Only GPUs come in numbers.
using Devices = std::vector<Place>;

std::string names_of(const Devices& devices);  // "cuda:0,cuda:1"
std::vector<std::string> keys_of(const Devices& devices);
std::vector<std::string> uuids_of(const Devices& devices);
std::optional<size_t> index_of(const Place& place, const Devices& devices);

// An amount of memory for each of a worker's devices. It is 0 where none was added.
struct DeviceBytes {
  uint64_t operator[](size_t device) const { return device < each.size() ? each[device] : 0; }
  uint64_t total() const { return std::reduce(each.begin(), each.end()); }
  void add(size_t device, uint64_t bytes) {
    if (device >= each.size()) each.resize(device + 1);
    each[device] += bytes;
  }

  std::vector<uint64_t> each;
};

}  // namespace stoker
