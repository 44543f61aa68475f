#include "supervisor/snapshot/dependencies.h"

#include <sys/resource.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <future>
#include <optional>
#include <set>

#include "base/text.h"
#include "supervisor/process/procfs.h"

namespace stoker {
namespace {

// Links to files are followed, as a Hugging Face cache needs. Links to folders could make a circle.
void add_named(const fs::path& path, WallClock::time_point started, std::set<std::string>& paths) {
  const std::optional<FileStamp> file = look_at(path);
  if (!file) return;
  paths.insert(path);
  if (fs::is_directory(path)) {
    for (const std::string& name : names_in(*file)) {
      if (!fs::is_symlink(path / name) || !fs::is_directory(path / name)) add_named(path / name, started, paths);
    }
  } else if (std::chrono::nanoseconds(std::min(file->modified_ns, file->changed_ns)) > started.time_since_epoch()) {
    fail("{} has changed since the worker started", path.string());
  }
}

// Compilers' caches, such as Triton's, write a library again while a process has it mapped.
bool maps_equal_bytes(pid_t pid, const ProcessMapping& mapping, const FileStamp& file) {
  const auto mapped = look_at(formatted("/proc/{}/map_files/{:x}-{:x}", pid, mapping.start, mapping.end));
  return mapped && mapped->bytes == file.bytes && checksum_of(*mapped) == checksum_of(file);
}

// Left out are the files that the image alone holds, and those that the process writes through its mapping.
void add_mapped(pid_t pid, std::set<std::string>& paths) {
  constexpr std::string_view kDeleted = " (deleted)";
  for (const ProcessMapping& mapping : mappings_of(pid)) {
    const std::string& path = mapping.name;
    if (!path.starts_with('/') || path.starts_with("/dev/") || mapping.writes_through) continue;
    if (!path.ends_with(kDeleted)) {
      paths.insert(path);
    } else if (const std::optional<FileStamp> successor = look_at(path.substr(0, path.size() - kDeleted.size()))) {
      if (!maps_equal_bytes(pid, mapping, *successor)) {
        fail("{} has been replaced since the worker started", successor->path);
      }
      paths.insert(successor->path);
    }
  }
}

// Instruction sets that a program may have chosen its code by. The kernel's other flags differ between hosts that run
// the same code well.
bool is_instruction_set(std::string_view flag) {
  constexpr std::string_view kPrefixes =
      "abm adx aes amx_ asimd atomics avx bf16 bmi clflushopt clwb crc32 f16c fma gfni i8mm movbe movdir pclmulqdq pni "
      "popcnt rdrand rdseed rtm sha sse ssse sve vaes vpclmulqdq waitpkg xsave";
  return std::ranges::any_of(split(kPrefixes, ' '),
                             [flag](std::string_view prefix) { return flag.starts_with(prefix); });
}

// Only the first core's entry is read: the whole file takes milliseconds on a large host.
std::vector<std::string> cpu_features() {
  std::ifstream cpuinfo("/proc/cpuinfo");
  std::string line;
  while (std::getline(cpuinfo, line) && !line.starts_with("flags") && !line.starts_with("Features")) continue;
  std::vector<std::string> features;
  for (const std::string_view flag : split(line, ' ')) {
    if (is_instruction_set(flag)) features.emplace_back(flag);
  }
  return features;
}

}  // namespace

std::vector<FileStamp> stamp_dependencies(const std::vector<fs::path>& named, const std::vector<pid_t>& pids,
                                          WallClock::time_point started, bool quick) {
  std::set<std::string> paths;
  for (const fs::path& path : named) {
    if (!look_at(path)) fail("it depends on {}, which is no file or folder", path.string());
    add_named(fs::absolute(path), started, paths);
  }
  for (const pid_t pid : pids) add_mapped(pid, paths);

  std::vector<FileStamp> stamps;
  for (const std::string& path : paths) {
    std::optional<FileStamp> stamp = look_at(path);
    if (!stamp) continue;
    stamp->checksum = quick ? quick_checksum_of(*stamp) : checksum_of(*stamp);
    stamps.push_back(std::move(*stamp));
  }
  return stamps;
}

// On a thread of its own, because a priority that has been lowered cannot be raised again.
std::vector<FileStamp> with_checksums(std::vector<FileStamp> stamps) {
  std::async(std::launch::async, [&stamps] {
    constexpr int kLowest = 19;
    ::setpriority(PRIO_PROCESS, ::gettid(), kLowest);
    for (FileStamp& stamp : stamps) {
      if (!stamp.checksum.empty() || stamp.kind != FileStamp::Kind::kContents || !is_untouched(stamp)) continue;
      try {
        std::string checksum = checksum_of(stamp);
        if (is_untouched(stamp)) stamp.checksum = std::move(checksum);
      } catch (const Error&) {
        continue;  // it is being replaced
      }
    }
  }).get();
  return stamps;
}

const HostFacts& this_host() {
  static const HostFacts host = [] {
    utsname system{};
    ::uname(&system);
    return HostFacts{system.machine, cpu_features(), system.release};
  }();
  return host;
}

}  // namespace stoker
