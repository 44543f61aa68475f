#include "supervisor/snapshot/forked.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <set>

#include "base/error.h"
#include "base/text.h"
#include "supervisor/process/procfs.h"
#include "supervisor/process/remote_calls.h"

namespace stoker {
namespace {

// Under another root only the exact names count, as a user may well have a folder ~/dev/nvidia.
bool is_gpu_file(std::string_view path) {
  if (path.starts_with("/dev/nvidia")) return true;
  constexpr std::array kNames{"ctl", "-uvm", "-uvm-tools", "-modeset"};
  constexpr std::array kNumberedNames{"", "-caps/nvidia-cap"};
  const std::string_view stem = path.substr(0, path.find_last_not_of("0123456789") + 1);
  const auto is_named = [stem](const char* name) { return stem.ends_with(std::string("/dev/nvidia") + name); };
  return stem == path ? std::ranges::any_of(kNames, is_named) : std::ranges::any_of(kNumberedNames, is_named);
}

// Each process binds one as CUDA begins, and keeps it through a checkpoint.
std::set<std::string> driver_sockets(pid_t pid) {
  std::set<std::string> names = bound_socket_names(pid);
  std::erase_if(names, [](const std::string& name) { return !name.starts_with("@cuda-uvmfd-"); });
  return names;
}

bool has_gpu_open(pid_t pid) {
  return std::ranges::any_of(open_files(pid), [](const auto& file) { return is_gpu_file(file.second); }) ||
         std::ranges::any_of(mappings_of(pid), is_gpu_file, &ProcessMapping::name);
}

void disarm(pid_t pid) {
  RemoteCalls process(pid);
  for (const ProcessMapping& mapping : mappings_of(pid)) {
    if (!is_gpu_file(mapping.name)) continue;
    process.call("unmap the GPU", SYS_mmap,
                 {mapping.start, mapping.end - mapping.start, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS});
  }
  // The numbers stay taken, as the driver's library may yet close them.
  const uint64_t inert = process.call("make a descriptor", SYS_eventfd2, {0, EFD_CLOEXEC});
  for (const auto& [fd, path] : open_files(pid)) {
    if (is_gpu_file(path)) process.call("close the GPU", SYS_dup3, {inert, static_cast<uint64_t>(fd), O_CLOEXEC});
  }
  process.call("close a descriptor", SYS_close, {inert});
}

}  // namespace

void disarm_forked_children(const std::vector<pid_t>& pids, const std::vector<pid_t>& checkpointed) {
  std::set<std::string> of_parents;
  for (const pid_t pid : checkpointed) of_parents.merge(driver_sockets(pid));
  for (const pid_t pid : pids) {
    if (std::ranges::count(checkpointed, pid) > 0 || !has_gpu_open(pid)) continue;
    const std::set<std::string> own = driver_sockets(pid);
    if (own.empty() || !std::ranges::includes(of_parents, own)) {
      fail("process {} ({}) has the GPU open, and was not checkpointed: it uses NVML alone, or its CUDA began only now",
           pid, one_line(trim(read_proc(pid, "comm"))));
    }
    disarm(pid);
  }
}

}  // namespace stoker
