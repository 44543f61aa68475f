// How much of a fake GPU is in use. As with a real one, that is whatever any process keeps alive.

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <memory>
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
  const auto device = std::ranges::find(process.gpus, gpu) - process.gpus.begin();
  return device < process.gpu_count && process.state < kCheckpointed ? process.private_bytes.at(device).load() : 0;
}

// Each path in /proc, with the memfd's name. Every allocation asks this of every process, and std::filesystem is slow.
std::vector<std::pair<std::string, std::string>> memfds_of(const std::string& process) {
  std::vector<std::pair<std::string, std::string>> found;
  const auto close = [](DIR* open) { ::closedir(open); };
  const std::unique_ptr<DIR, decltype(close)> folder(::opendir((process + "/fd").c_str()));
  std::array<char, 256> link{};
  while (const dirent* entry = folder ? ::readdir(folder.get()) : nullptr) {
    const ssize_t length = ::readlinkat(::dirfd(folder.get()), entry->d_name, link.data(), link.size());
    if (length > 0 && std::string_view(link.data(), length).starts_with("/memfd:fake-cuda"))
      found.emplace_back(process + "/fd/" + entry->d_name, std::string(link.data(), length));
  }
  return found;
}

uint64_t taken_by_others(GpuId gpu) {
  std::ifstream file(fs::path(std::getenv("FAKE_CUDA_FAULTS")) / "taken");
  uint64_t mib = 0;
  for (int index = 0; index <= (gpu & 0xff); ++index) {
    if (!(file >> mib)) return 0;
  }
  return mib << 20;
}

// A process's figure includes the allocations that it has handles of. One that is shared counts for one process.
uint64_t charge(const std::set<std::string>& handles, std::set<std::string>& charged) {
  uint64_t bytes = 0;
  for (const std::string& handle : handles) bytes += charged.insert(handle).second ? std::stoull(handle) : 0;
  return bytes;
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
  std::set<std::string> charged;
  uint64_t used = taken_by_others(gpu);
  const auto note = [&](const std::string& text) {
    const size_t at = text.find(prefix);
    if (at == std::string::npos) return;
    const std::string rest = text.substr(at + prefix.size());
    if (allocations.insert(rest).second) used += std::stoull(rest);
  };

  const fs::path outer = fs::path(std::getenv("FAKE_CUDA_FAULTS")) / "proc";
  for (const fs::directory_entry& folder : fs::directory_iterator(fs::exists(outer / "1") ? outer : "/proc")) {
    if (std::isdigit(folder.path().filename().string().front()) == 0) continue;
    const pid_t pid = std::stoi(folder.path().filename());
    bool uses_cuda = false;
    uint64_t of_process = 0;
    std::set<std::string> handles;
    for (const auto& [fd, name] : memfds_of(folder.path())) {
      note(name);
      if (const size_t at = name.find(prefix); at != std::string::npos) handles.insert(name.substr(at + prefix.size()));
      if (name.find(process) == std::string::npos || std::exchange(uses_cuda, true)) continue;
      const uint64_t bytes = private_bytes_on(gpu, fd);
      used += bytes;
      of_process += bytes;
    }
    if (!uses_cuda) continue;
    if (private_bytes != nullptr) (*private_bytes)[pid] = of_process + charge(handles, charged);
    std::ifstream maps(folder.path() / "maps");
    for (std::string line; std::getline(maps, line);) note(line);
  }
  return kFreeBytes - std::min(kFreeBytes, used);
}

}  // namespace stoker::fake
