#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "supervisor/driver/gpu.h"

// What the supervisor and a stoker-driver helper say to each other. The helper sends Begun before it acts on a call,
// so a call without one can safely go to another helper, and then the call's Answer or a Refusal.

namespace stoker::driver_call {

struct Done {};

struct Bytes {
  uint64_t bytes = 0;
  static auto fields(auto& m) { return std::tie(m.bytes); }
};

struct Pids {
  std::vector<int32_t> pids;
  static auto fields(auto& m) { return std::tie(m.pids); }
};

struct Survey {
  using Answer = GpuInventory;
};

struct FreeBytes {
  using Answer = Bytes;
  std::string gpu_uuid;
  static auto fields(auto& m) { return std::tie(m.gpu_uuid); }
};

struct ProcessBytes {
  using Answer = Bytes;
  std::string gpu_uuid;
  std::vector<int32_t> pids;
  static auto fields(auto& m) { return std::tie(m.gpu_uuid, m.pids); }
};

struct FindCuda {
  using Answer = Pids;
  std::vector<int32_t> pids;
  static auto fields(auto& m) { return std::tie(m.pids); }
};

struct Checkpoint {
  using Answer = Done;
  std::vector<int32_t> pids;
  uint32_t lock_timeout_ms = 0;  // for each process
  static auto fields(auto& m) { return std::tie(m.pids, m.lock_timeout_ms); }
};

struct Restore {
  using Answer = Done;
  std::vector<int32_t> pids;
  std::vector<GpuPair> remap;
  static auto fields(auto& m) { return std::tie(m.pids, m.remap); }
};

struct Begun {};

struct Refusal {
  std::string reason;
  bool undone = true;  // false if a checkpoint that was refused has left processes locked
  static auto fields(auto& m) { return std::tie(m.reason, m.undone); }
};

using Request = std::variant<Survey, FreeBytes, FindCuda, Checkpoint, Restore, ProcessBytes>;
using Reply = std::variant<Begun, Refusal, Done, GpuInventory, Bytes, Pids>;

}  // namespace stoker::driver_call
