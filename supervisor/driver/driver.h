#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/error.h"
#include "supervisor/async/task.h"
#include "supervisor/driver/gpu.h"

namespace stoker {

// The driver's own answer, unlike a helper that died or hung. After a checkpoint, the processes run as before.
class DriverRefused : public Error {
 public:
  using Error::Error;
};

// The supervisor's way to the NVIDIA driver. Each call runs in a helper process of its own, which is killed at the
// deadline or when the task is cancelled, so a call that hangs delays no other. Pids are as the supervisor sees them.
// Failures are Errors. It belongs to the event loop's thread, and must outlive its tasks.
class Driver {
 public:
  Driver();
  ~Driver();

  // The driver's answer is remembered. Empty on a host without a working driver, and why_no_gpus() then gives the
  // reason.
  Task<std::vector<Gpu>> gpus();
  // The latest answer; none before the first.
  const GpuInventory& inventory() const;
  const std::vector<Gpu>& known_gpus() const { return inventory().gpus; }
  // Takes an answer that this process got before an exec.
  void inherit(GpuInventory inventory);
  // Asks again, for a GPU may have gone. Throws an Error if none is left.
  Task<std::vector<Gpu>> gpus_now();
  // After gpus(): one line each, or empty if there are GPUs and if the driver can checkpoint.
  const std::string& why_no_gpus() const;
  const std::string& why_no_checkpoint() const { return inventory().why_no_checkpoint; }

  // What no process holds at this moment. Creates no context.
  Task<uint64_t> free_bytes(std::string gpu_uuid);
  // What those processes hold there, or 0 if the driver cannot tell.
  Task<uint64_t> process_bytes(std::string gpu_uuid, std::vector<pid_t> pids);

  // Those of `pids` that have initialised CUDA, whether running or checkpointed. None on a host without GPUs.
  Task<std::vector<pid_t>> cuda_processes(std::vector<pid_t> pids, Duration timeout);

  // Locks all, then moves the GPU state of each into its own RAM, all at once. If the driver refuses, that is undone;
  // if the time runs out or the task is cancelled, their state is unknown. An empty list succeeds at once, on any host.
  Task<> checkpoint(std::vector<pid_t> pids, Duration timeout);

  // Restores all, then unlocks all. After a failure the processes are of no use. An empty list succeeds at once.
  // Without a `remap` they come back on the GPUs that they had.
  Task<> restore(std::vector<pid_t> pids, Duration timeout, std::vector<GpuPair> remap = {});

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace stoker
