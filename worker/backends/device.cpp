#include "worker/backends/device.h"

#include <dlfcn.h>

#include <algorithm>
#include <charconv>
#include <cstring>

#include "base/error.h"
#include "base/host_memory.h"
#include "base/install.h"
#include "base/log.h"
#include "base/mapping.h"
#include "base/parallel.h"
#include "base/text.h"
#include "base/units.h"
#include "worker/backends/cpu/cpu_backend.h"
#include "worker/backends/cpu/cpu_decoder.h"

namespace stoker {
namespace {

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(int threads) : threads_(threads) {}

  uint64_t total_bytes() override { return total_host_bytes(); }
  uint64_t free_bytes() override { return available_host_bytes(); }

  uint64_t instance_bytes(const Architecture& architecture, const BackendLimits& limits, int /*decode_sms*/) override {
    constexpr uint64_t kProcessBytes = 64 * kMiB;  // the program, its tokenizer and its requests
    return kProcessBytes + CpuDecoder::scratch_bytes(architecture, limits);
  }

  std::byte* allocate(uint64_t bytes) override { return allocated_.emplace_back(Mapping::anonymous(bytes)).data(); }

  void upload(std::byte* to, uint64_t bytes, const FillFunction& fill) override {
    constexpr uint64_t kPieceBytes = 4 * kMiB;
    parallel_for(divide_up(bytes, kPieceBytes), usable_cores(), [&](size_t piece, int /*thread*/) {
      const uint64_t offset = piece * kPieceBytes;
      fill(offset, {to + offset, std::min(kPieceBytes, bytes - offset)});
    });
  }

  void clear(std::byte* memory, uint64_t bytes) override { std::memset(memory, 0, bytes); }

  std::unique_ptr<Backend> make_backend(const Architecture& architecture, const BackendLimits& limits) override {
    // More threads add no memory bandwidth, only more waiting for the slowest.
    constexpr int kMaxThreads = 32;
    return make_cpu_backend(architecture, limits, threads_ > 0 ? threads_ : std::min(usable_cores(), kMaxThreads));
  }

  // A warning and no error, since a worker may be on the CPU for only a while.
  Lanes make_lanes(const Architecture& architecture, const BackendLimits& limits, int decode_sms) override {
    if (decode_sms != 0) log_warning("decode_sms has no effect on the CPU");
    return {.main = make_backend(architecture, limits)};
  }

 private:
  int threads_;
  std::vector<Mapping> allocated_;
};

// The number after `prefix`, if that is all of `name`.
std::optional<int> index_after(std::string_view prefix, std::string_view name) {
  if (!name.starts_with(prefix)) return std::nullopt;
  uint16_t index = 0;
  const auto [end, error] = std::from_chars(name.data() + prefix.size(), name.data() + name.size(), index);
  return error == std::errc() && end == name.data() + name.size() ? std::optional<int>(index) : std::nullopt;
}

// The module stays loaded for the life of the process, as the CUDA runtime inside it requires.
std::unique_ptr<Device> open_cuda_device(int index) {
  const fs::path path = own_program(kCudaModule);
  if (!fs::exists(path)) {
    fail_input(
        "cannot use cuda:{}: this Stoker was built without CUDA; build it with the CUDA 13 toolkit, or use the device "
        "cpu",
        index);
  }
  void* module = ::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = module == nullptr ? nullptr : ::dlsym(module, kCudaEntryPoint);
  if (entry == nullptr) {
    fail_input("cannot use cuda:{}: {}; install the NVIDIA driver and the CUDA 13 libraries, or use the device cpu",
               index, ::dlerror());
  }
  return std::unique_ptr<Device>(reinterpret_cast<OpenCudaDevice>(entry)(index));
}

}  // namespace

std::unique_ptr<Device> open_device(const std::string& name, int cpu_threads) {
  if (name == "cpu" || index_after("cpu:", name)) return std::make_unique<CpuDevice>(cpu_threads);
  if (const std::optional<int> index = index_after("cuda:", name)) return open_cuda_device(*index);
  fail_input("there is no device \"{}\"; use cpu, cpu:N or cuda:N", one_line(name));
}

}  // namespace stoker
