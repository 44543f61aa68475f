#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <thread>

#include "base/file.h"
#include "base/mapping.h"
#include "tests/support/fake_cuda/fake_cuda.h"

namespace stoker::fake {
namespace {

constexpr std::chrono::milliseconds kPollInterval(2);

UniqueFd own_state_fd;
Mapping own_state_mapping;
Process* own_state = nullptr;

// Empty if the process has not called cuInit.
Mapping state_of(pid_t pid) {
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator("/proc/" + std::to_string(pid) + "/fd", ignored)) {
    if (fs::read_symlink(entry, ignored).string().find("fake-cuda-process") == std::string::npos) continue;
    return map_process(entry);
  }
  return {};
}

template <typename Action>
cu::Result with_process(const char* call, pid_t pid, Action action) {
  const Mapping mapping = state_of(pid);
  if (mapping.size() == 0) return cu::kNotInitialized;
  Process& process = *reinterpret_cast<Process*>(mapping.data());
  if (const cu::Result fault = injected(call, pid, &process)) return fault;
  return action(process);
}

cu::Result change(Process& process, State from, State to) {
  return process.state.compare_exchange_strong(from, to) ? cu::kSuccess : kIllegalState;
}

// Empty if the pairs break a rule: the driver is 580 or later, every GPU that the kernel exposed to the process is
// listed, no two go to the same, and each goes to one that is here. On its own host, none that it sees goes out of
// sight.
std::vector<GpuId> remap(const Process& process, std::span<const cu::UuidPair> pairs) {
  std::vector<GpuId> gpus(process.gpus.begin(), process.gpus.begin() + process.exposed_count);
  const std::vector<GpuId> seen(gpus.begin(), gpus.begin() + process.gpu_count);
  const std::vector<GpuId> here = host_gpus();
  const auto has = [](const std::vector<GpuId>& among, GpuId gpu) { return std::ranges::count(among, gpu) > 0; };
  if (pairs.empty()) return std::ranges::all_of(seen, std::bind_front(has, here)) ? gpus : std::vector<GpuId>();
  if (pairs.size() != gpus.size() || driver_version() < 580) return {};
  std::vector<GpuId> targets;
  for (const GpuId from : gpus) {
    const auto pair = std::ranges::find(pairs, uuid_of(from), &cu::UuidPair::from);
    if (pair == pairs.end()) return {};
    const GpuId to = id_of(pair->to);
    if (!has(here, to) || has(targets, to) || (has(here, from) && has(seen, from) && !has(seen, to))) return {};
    targets.push_back(to);
  }
  return targets;
}

cu::Result injected_once(const fs::path& path, std::string_view call, const Process* target) {
  std::ifstream file(path);
  std::string wanted;
  std::string program;
  std::string action;
  int index = 0;
  cu::Result code = cu::kSuccess;
  if (!(file >> wanted >> index >> program >> action) || wanted != call) return cu::kSuccess;
  file >> code;
  const Process* process = target != nullptr ? target : own_state;
  bool concerned = false;
  for (int device = 0; process != nullptr && device < process->gpu_count; ++device) {
    const bool uses_it = target != nullptr ? (target->contexts >> device & 1) != 0 : device == current_device();
    concerned = concerned || (uses_it && (process->gpus.at(device) & 0xff) == index);
  }
  if (!concerned || !std::string_view(program_invocation_short_name).starts_with(program)) return cu::kSuccess;
  if (::rename(path.c_str(), (path.string() + ".reached").c_str()) != 0) return cu::kSuccess;
  if (action == "crash") ::raise(SIGKILL);
  return code;
}

}  // namespace

Process* this_process() { return own_state; }

void initialise_this_process() {
  if (own_state != nullptr) return;
  own_state_fd = make_memfd(process_name().c_str(), sizeof(Process));
  own_state_mapping = Mapping::shared(own_state_fd.get(), sizeof(Process), true);
  own_state = reinterpret_cast<Process*>(own_state_mapping.data());
  std::vector<GpuId> gpus = visible_gpus();
  own_state->gpu_count = static_cast<int>(gpus.size());
  for (const GpuId gpu : host_gpus()) {
    if (std::ranges::count(gpus, gpu) == 0) gpus.push_back(gpu);
  }
  for (const GpuId gpu : gpus) own_state->gpus.at(own_state->exposed_count++) = gpu;
  ::pthread_atfork(nullptr, nullptr, [] { own_state_fd.reset(); });
}

cu::Result injected(const char* call, pid_t target, const Process* its_state) {
  const char* folder = std::getenv("FAKE_CUDA_FAULTS");
  if (folder == nullptr) return cu::kSuccess;
  if (const cu::Result fault = injected_once(fs::path(folder) / "once", call, its_state)) return fault;
  const fs::path path = fs::path(folder) / call;
  std::ifstream file(path);
  std::string action;
  cu::Result code = cu::kSuccess;
  pid_t only = 0;
  if (!(file >> action)) return cu::kSuccess;
  if (action == "fail") file >> code;
  if (file >> only && only != target) return cu::kSuccess;

  std::ofstream(path.string() + ".reached") << ::getpid();
  if (action == "crash") ::raise(SIGKILL);
  while (action == "hang" && fs::exists(path)) std::this_thread::sleep_for(kPollInterval);
  return code;
}

cu::Result enter(const char* call) {
  if (own_state == nullptr) return cu::kNotInitialized;
  while (own_state->state != kRunning) std::this_thread::sleep_for(kPollInterval);
  return injected(call);
}

FAKE_API cu::Result cuCheckpointProcessGetState(int pid, int* state) {
  return with_process(__func__, pid, [&](Process& process) {
    *state = process.state;
    return cu::kSuccess;
  });
}

FAKE_API cu::Result cuCheckpointProcessLock(int pid, cu::LockArguments* /*arguments*/) {
  if (is_mig()) return kNotSupported;
  return with_process(__func__, pid, [](Process& process) { return change(process, kRunning, kLocked); });
}

FAKE_API cu::Result cuCheckpointProcessCheckpoint(int pid, cu::NoArguments* /*arguments*/) {
  return with_process(__func__, pid, [](Process& process) { return change(process, kLocked, kCheckpointed); });
}

FAKE_API cu::Result cuCheckpointProcessRestore(int pid, cu::RestoreArguments* arguments) {
  if (own_state == nullptr) return cu::kNotInitialized;
  return with_process(__func__, pid, [arguments](Process& process) {
    const std::vector<GpuId> gpus = remap(process, {arguments->pairs, arguments->pair_count});
    if (gpus.empty()) return cu::kInvalidValue;
    bool fits = true;
    for (int device = 0; device < process.gpu_count; ++device) {
      const uint64_t bytes = process.private_bytes.at(device);
      fits = fits && (bytes == 0 || bytes <= free_bytes(gpus.at(device)));
    }
    if (process.imports != 0 || !fits) {
      change(process, kCheckpointed, kFailed);
      return fits ? kNotSupported : cu::kOutOfMemory;
    }
    std::ranges::copy(gpus, process.gpus.begin());
    return change(process, kCheckpointed, kLocked);
  });
}

FAKE_API cu::Result cuCheckpointProcessUnlock(int pid, cu::NoArguments* /*arguments*/) {
  return with_process(__func__, pid, [](Process& process) { return change(process, kLocked, kRunning); });
}

}  // namespace stoker::fake
