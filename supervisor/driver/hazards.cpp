#include "supervisor/driver/hazards.h"

#include <unistd.h>

#include <algorithm>
#include <set>

#include "base/format.h"
#include "base/text.h"
#include "supervisor/async/wait.h"
#include "supervisor/process/procfs.h"

namespace stoker {
namespace {

// What /proc shows of one process. All is empty for one that does not use CUDA, or has ended.
struct Traces {
  std::string label;
  std::vector<ProcessMapping> mappings;
  std::string environment;
  std::set<std::string> files;    // where its descriptors lead
  std::set<std::string> sockets;  // the names that its Unix sockets are bound to
};

Traces read_traces(pid_t pid) {
  Traces traces;
  for (const auto& [fd, path] : open_files(pid)) traces.files.insert(path);
  const bool uses_gpu = std::ranges::any_of(traces.files, [](auto& file) { return file.ends_with("/dev/nvidia-uvm"); });
  if (!uses_gpu) return {};

  traces.label = formatted("process {} ({})", pid, one_line(trim(read_proc(pid, "comm"))));
  traces.mappings = mappings_of(pid);
  traces.environment = read_proc(pid, "environ");
  traces.sockets = bound_socket_names(pid);
  return traces;
}

std::string_view variable(const Traces& process, const std::string& name, std::string_view fallback = {}) {
  for (const std::string_view entry : split(process.environment, '\0')) {
    if (entry.starts_with(name + '=')) return entry.substr(name.size() + 1);
  }
  return fallback;
}

// Every context maps /dev/nvidia-uvm for its own use, in a range that the driver reserves from 8 GiB up. Managed
// allocations are mapped among the process's ordinary memory. If that range was taken, the two look alike.
bool has_managed_memory(const Traces& process) {
  constexpr uint64_t kOrdinaryAddresses = uint64_t{1} << 40;
  bool low = false;
  bool high = false;
  for (const ProcessMapping& mapping : process.mappings) {
    if (mapping.name.ends_with("/dev/nvidia-uvm")) (mapping.start < kOrdinaryAddresses ? low : high) = true;
  }
  return low && high;
}

// Each communicator's proxy thread has such a socket, until the communicator is destroyed.
bool has_nccl_communicator(const Traces& process) {
  return std::ranges::any_of(process.sockets,
                             [](auto& name) { return name.find("tmp/nccl-socket-") != std::string::npos; });
}

// Capabilities in this range give access to one MIG instance. NVML opens others on any host.
bool uses_mig(const Traces& process) {
  constexpr std::string_view kCapability = "/dev/nvidia-caps/nvidia-cap";
  constexpr int64_t kFirstInstance = 3;
  constexpr int64_t kLastInstance = 4322;
  for (const std::string_view file : process.files) {
    const size_t at = file.find(kCapability);
    const int64_t number =
        at == std::string_view::npos ? 0 : to_number(file.substr(at + kCapability.size())).value_or(0);
    if (number >= kFirstInstance && number <= kLastInstance) return true;
  }
  return variable(process, "CUDA_VISIBLE_DEVICES").starts_with("MIG-");
}

// The driver uses an MPS daemon whenever one listens there. A socket file that a dead one left is not in the table.
bool uses_mps(const Traces& process) {
  const fs::path control = fs::path(variable(process, "CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")) / "control";
  return std::ranges::any_of(named_sockets(::getpid()), [&](auto& socket) { return control == socket.second; });
}

// An adapter would go on reading and writing the memory that was registered with it.
bool uses_infiniband(const Traces& process) {
  return std::ranges::any_of(process.files,
                             [](auto& file) { return file.find("/dev/infiniband/uverbs") != std::string::npos; });
}

std::string_view cause_within(const Traces& process, bool ranks) {
  if (!ranks && has_nccl_communicator(process)) return "has a live NCCL communicator, which hangs a checkpoint";
  // One rank's kernel waits for the other's, which never gets its turn. The driver ends both with Xid 109.
  if (has_nccl_communicator(process) && variable(process, "NCCL_MULTI_RANK_GPU_ENABLE", "0") != "0")
    return "may share its GPU with another NCCL rank, and a restored process's kernels cannot be interrupted";
  if (ranks && uses_infiniband(process))
    return "has InfiniBand open; if all its ranks are on this host, set NCCL_IB_DISABLE=1";
  if (has_managed_memory(process)) return "has managed memory (cudaMallocManaged), which cannot be checkpointed";
  if (uses_mig(process)) return "runs on a MIG instance, where the driver cannot checkpoint";
  if (uses_mps(process)) return "runs under MPS, where the driver cannot checkpoint";
  return {};
}

std::string first_hazard(const std::vector<pid_t>& pids, bool ranks) {
  for (const pid_t pid : pids) {
    const Traces process = read_traces(pid);
    if (process.label.empty()) continue;
    if (const std::string_view cause = cause_within(process, ranks); !cause.empty()) {
      return formatted("{} {}", process.label, cause);
    }
  }
  return {};
}

}  // namespace

Task<std::string> find_checkpoint_hazard(std::vector<pid_t> pids, bool ranks) {
  // Reading a process's maps waits for its memory lock, which a driver call can hold.
  return in_thread([pids = std::move(pids), ranks] { return first_hazard(pids, ranks); });
}

}  // namespace stoker
