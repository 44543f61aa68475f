#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace stoker {

struct Gpu {
  int32_t index = 0;  // the N of "cuda:N" in a process with the supervisor's environment
  std::string uuid;   // "GPU-..." or "MIG-...", as nvidia-smi prints it
  std::string name;
  uint64_t total_bytes = 0;
  std::string driver_version;  // "580.178.04"
  static auto fields(auto& m) { return std::tie(m.index, m.uuid, m.name, m.total_bytes, m.driver_version); }
};

// What the driver says of a host.
struct GpuInventory {
  std::vector<Gpu> gpus;
  std::string why_no_checkpoint;    // empty if the driver can checkpoint
  std::string why_no_remap;         // empty unless its checkpoints come back only on the GPU that they left
  std::vector<std::string> hidden;  // the UUIDs of those that the kernel exposes and CUDA_VISIBLE_DEVICES leaves out
  static auto fields(auto& m) { return std::tie(m.gpus, m.why_no_checkpoint, m.why_no_remap, m.hidden); }
};

// What a process had on one GPU is restored on another, or on the same. Both are UUIDs.
struct GpuPair {
  std::string from;
  std::string to;
  bool operator==(const GpuPair&) const = default;
  static auto fields(auto& m) { return std::tie(m.from, m.to); }
};

}  // namespace stoker
