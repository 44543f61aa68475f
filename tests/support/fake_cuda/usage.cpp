// How much of a fake GPU is in use. As with a real one, that is whatever any process keeps alive.

#include <fcntl.h>

#include <cstdlib>
#include <fstream>
#include <set>

#include "base/error.h"
#include "base/file.h"
#include "base/hash.h"
#include "base/mapping.h"
#include "tests/support/fake_cuda/fake_cuda.h"

namespace stoker::fake {
namespace {

std::string memory_prefix() {
  return process_name().replace(0, sizeof "fake-cuda-process" - 1, "fake-cuda-memory") + ':';
}

uint64_t private_bytes_on(GpuId gpu, const fs::path& descriptor) {
  const Mapping mapping = map_process(descriptor);
  if (mapping.size() == 0) return 0;
  const auto& process = *reinterpret_cast<const Process*>(mapping.data());
  return process.gpus[0] == gpu && process.state < kCheckpointed ? process.private_bytes.load() : 0;
}

}  // namespace

// The memfd has no size at first, whether cuInit makes it or CRIU, and a read of it would then end this process.
Mapping map_process(const fs::path& descriptor) {
  const UniqueFd file(::open(descriptor.c_str(), O_RDWR | O_CLOEXEC));
  return file && size_of(file.get()) >= sizeof(Process) ? Mapping::shared(file.get(), sizeof(Process), true)
                                                        : Mapping();
}

std::string process_name() {
  const char* folder = std::getenv("FAKE_CUDA_FAULTS");
  return "fake-cuda-process-" + hash_text(folder != nullptr ? folder : "").hex();
}

std::string memory_name(GpuId gpu, uint64_t bytes) {
  return formatted("{}{}:{}:{}", memory_prefix(), gpu, bytes, random_u64());
}

GpuId gpu_of_memory(int fd) {
  const std::string name = fs::read_symlink(formatted("/proc/self/fd/{}", fd));
  return std::stoi(name.substr(name.find(':', name.find("fake-cuda-memory")) + 1));
}

uint64_t free_bytes(GpuId gpu, std::map<pid_t, uint64_t>* private_bytes) {
  if (std::getenv("FAKE_CUDA_FAULTS") == nullptr) return kFreeBytes;
  const std::string prefix = formatted("{}{}:", memory_prefix(), gpu);
  const std::string process = process_name();
  std::set<std::string> allocations;
  uint64_t used = 0;
  const auto note = [&](const std::string& text) {
    const size_t at = text.find(prefix);
    if (at == std::string::npos) return;
    const std::string rest = text.substr(at + prefix.size());
    if (allocations.insert(rest).second) used += std::stoull(rest);
  };

  std::error_code gone;
  const fs::path outer = fs::path(std::getenv("FAKE_CUDA_FAULTS")) / "proc";
  for (const fs::directory_entry& folder : fs::directory_iterator(fs::exists(outer / "1") ? outer : "/proc")) {
    if (std::isdigit(folder.path().filename().string().front()) == 0) continue;
    bool uses_cuda = false;
    for (auto fd = fs::directory_iterator(folder.path() / "fd", gone); fd != fs::directory_iterator();
         fd.increment(gone)) {
      const std::string name = fs::read_symlink(*fd, gone);
      note(name);
      if (name.find(process) == std::string::npos || std::exchange(uses_cuda, true)) continue;
      const uint64_t bytes = private_bytes_on(gpu, *fd);
      used += bytes;
      if (private_bytes != nullptr) (*private_bytes)[std::stoi(folder.path().filename())] = bytes;
    }
    std::ifstream maps(uses_cuda ? folder.path() / "maps" : "");
    for (std::string line; std::getline(maps, line);) note(line);
  }
  return kFreeBytes - std::min(kFreeBytes, used);
}

}  // namespace stoker::fake
