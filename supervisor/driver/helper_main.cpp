// stoker-driver: makes the supervisor's driver calls, so that one that hangs can be killed. It never creates a context.

#include <array>
#include <span>

#include "base/log.h"
#include "base/parallel.h"
#include "ipc/channel.h"
#include "ipc/cuda_driver.h"
#include "supervisor/driver/helper_protocol.h"
#include "supervisor/driver/nvml.h"
#include "supervisor/driver/parent.h"

namespace stoker::driver_call {
namespace {

constexpr int kFirstCudaThatRemaps = 13'000;  // that of driver 580

// A checkpoint was refused, and its processes could not be made to run again.
class NotUndone : public Error {
 public:
  using Error::Error;
};

int cuda_version() {
  int version = 0;
  cu::driver_version(&version);
  return version;
}

// Some containers are given libcuda and not NVML. Their GPUs are still of use.
std::string driver_version() {
  try {
    return nvml::driver_version();
  } catch (const Error&) {
    return formatted("for CUDA {}.{}", cuda_version() / 1000, cuda_version() % 1000 / 10);
  }
}

std::vector<std::string> hidden_gpus(const std::vector<Gpu>& visible) {
  try {
    std::vector<std::string> uuids = nvml::gpu_uuids();
    for (const Gpu& gpu : visible) std::erase(uuids, gpu.uuid);
    return uuids;
  } catch (const Error&) {
    return {};
  }
}

// Such as "NVIDIA H100 80GB HBM3 MIG 1g.10gb". Where CUDA shows one such instance, it shows no whole GPU.
bool is_mig(const Gpu& gpu) { return gpu.name.find(" MIG ") != std::string::npos; }

Gpu describe_gpu(int index) {
  cu::Device device = 0;
  cu::Uuid uuid{};
  std::array<char, 256> name{};
  size_t total_bytes = 0;
  cu::device_at(&device, index);
  cu::device_uuid(&uuid, device);
  cu::device_name(name.data(), name.size(), device);
  cu::device_bytes(&total_bytes, device);
  Gpu gpu{index, cu::format_uuid(uuid), name.data(), total_bytes, driver_version()};
  if (is_mig(gpu)) gpu.uuid.replace(0, 3, "MIG");  // as NVML and CUDA_VISIBLE_DEVICES want it
  return gpu;
}

std::string why_no_checkpoint() {
  if (cu::checkpoint_process.exists()) return {};
  return formatted("checkpoints need NVIDIA's driver 570 or later, and this host has the driver {}", driver_version());
}

void require_checkpoints() {
  if (const std::string reason = why_no_checkpoint(); !reason.empty()) throw Error(reason);
}

template <typename Arguments>
void apply(const cu::Call<int, Arguments*>& call, std::string_view verb, int pid, Arguments arguments = {}) {
  const cu::Result result = call.attempt(pid, &arguments);
  if (result == cu::kNotReady) fail("cannot {} process {}: its work on the GPU did not finish in time", verb, pid);
  if (result != cu::kSuccess) fail("the driver cannot {} process {}: {}", verb, pid, cu::describe(result));
}

// None runs until all have their memory back, as they may share some.
void resume(std::span<const int32_t> checkpointed, std::span<const int32_t> locked,
            std::span<const GpuPair> remap = {}) {
  std::vector<cu::UuidPair> pairs;
  for (const GpuPair& pair : remap) pairs.push_back({cu::parse_uuid(pair.from), cu::parse_uuid(pair.to)});
  const cu::RestoreArguments arguments{pairs.empty() ? nullptr : pairs.data(), static_cast<uint32_t>(pairs.size())};
  parallel_for(checkpointed.size(), static_cast<int>(checkpointed.size()), [&](size_t index, int /*thread*/) {
    apply(cu::restore_process, "restore", checkpointed[index], arguments);
  });
  for (const int pid : locked) apply(cu::unlock_process, "unlock", pid);
}

GpuInventory answer(const Survey& /*call*/) {
  int count = 0;
  cu::device_count(&count);
  if (count == 0) fail("the NVIDIA driver sees no GPU");
  GpuInventory inventory{.why_no_checkpoint = why_no_checkpoint()};
  for (int index = 0; index < count; ++index) inventory.gpus.push_back(describe_gpu(index));
  inventory.hidden = hidden_gpus(inventory.gpus);
  if (is_mig(inventory.gpus.front())) inventory.why_no_checkpoint = "the driver cannot checkpoint on a MIG instance";
  if (inventory.why_no_checkpoint.empty() && cuda_version() < kFirstCudaThatRemaps) {
    inventory.why_no_remap = formatted(
        "a move to another GPU needs NVIDIA's driver 580 or later, and this host has the driver {}", driver_version());
  }
  return inventory;
}

Bytes answer(const FreeBytes& call) { return {nvml::free_bytes(call.gpu_uuid)}; }

Bytes answer(const ProcessBytes& call) { return {nvml::process_bytes(call.gpu_uuid, call.pids)}; }

Pids answer(const FindCuda& call) {
  require_checkpoints();
  Pids found;
  for (const int pid : call.pids) {
    int state = 0;
    if (cu::process_state.attempt(pid, &state) == cu::kSuccess) found.pids.push_back(pid);
  }
  return found;
}

Done answer(const Checkpoint& call) {
  require_checkpoints();
  const std::span pids(call.pids);
  size_t locked = 0;
  std::vector<int32_t> checkpointed(pids.size());
  try {
    for (; locked < pids.size(); ++locked) apply(cu::lock_process, "lock", pids[locked], {call.lock_timeout_ms});
    parallel_for(pids.size(), static_cast<int>(pids.size()), [&](size_t index, int /*thread*/) {
      apply(cu::checkpoint_process, "checkpoint", pids[index]);
      checkpointed[index] = pids[index];
    });
  } catch (const Error& cause) {
    try {
      std::erase(checkpointed, 0);
      resume(checkpointed, pids.first(locked));
    } catch (const Error& undoing) {
      throw NotUndone(formatted("{}; then {}", cause.what(), undoing.what()));
    }
    throw;
  }
  return {};
}

Done answer(const Restore& call) {
  require_checkpoints();
  resume(call.pids, call.pids, call.remap);
  return {};
}

Reply reply_to(const Request& request) {
  try {
    cu::init(0);
    return std::visit([](const auto& call) -> Reply { return answer(call); }, request);
  } catch (const Error& error) {
    return Refusal{error.what(), dynamic_cast<const NotUndone*>(&error) == nullptr};
  }
}

// No call then waits for this, and while any process has the GPU open, the cuInit of every other is ten times faster.
void initialise_early() {
  try {
    cu::init(0);
    nvml::initialise();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the call that needs it reports the same error
  }
}

void serve() {
  Channel channel(socket_to_parent());
  initialise_early();
  while (std::optional<Frame> frame = channel.receive()) {
    channel.send(encode<Reply>(Begun{}));
    channel.send(encode(reply_to(decode<Request>(std::move(*frame)))));
  }
}

}  // namespace
}  // namespace stoker::driver_call

int main() {
  try {
    stoker::driver_call::serve();
    return 0;
  } catch (const std::exception& error) {
    stoker::log_error("{}", error.what());
    return 1;
  }
}
