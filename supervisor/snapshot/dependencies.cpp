#include "supervisor/snapshot/dependencies.h"

#include <sys/stat.h>
#include <sys/utsname.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "base/hash.h"
#include "base/text.h"
#include "supervisor/process/procfs.h"
#include "supervisor/snapshot/checksum.h"

namespace stoker {
namespace {

constexpr uint64_t kMaxHashedBytes = 256 * kMiB;

int64_t to_ns(const timespec& time) { return time.tv_sec * int64_t{1'000'000'000} + time.tv_nsec; }

// Without the checksum. Nothing if it is neither a file nor a folder.
std::optional<FileStamp> look_at(const std::string& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0 || (!S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode))) return std::nullopt;
  const uint64_t bytes = S_ISREG(status.st_mode) ? status.st_size : 0;
  return FileStamp{path, bytes, to_ns(status.st_mtim), to_ns(status.st_ctim)};
}

bool untouched(const FileStamp& then, const FileStamp& now) {
  return then.bytes == now.bytes && then.modified_ns == now.modified_ns && then.changed_ns == now.changed_ns;
}

// Python's byte code and tools' dot files come and go without the program's changing.
std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (!name.starts_with('.') && name != "__pycache__") names.insert(name);
  }
  if (error) fail("cannot read the folder {}: {}", folder.string(), error.message());
  return names;
}

std::string compute_checksum(const FileStamp& file) {
  if (!fs::is_directory(file.path)) return checksum_files({{file.path, file.bytes}}).front();
  const std::set<std::string> names = names_in(file.path);
  return hash_text(join({names.begin(), names.end()}, "/")).hex();
}

// Remembered, because on another host every file's stamp differs, and would at every recovery.
std::string checksum_of(FileStamp file) {
  struct Known {
    std::mutex mutex;
    std::map<std::string, FileStamp> files;
  };
  static Known& known = *new Known;  // never destroyed: a cancelled task's thread may be here at exit
  {
    const std::scoped_lock lock(known.mutex);
    const auto found = known.files.find(file.path);
    if (found != known.files.end() && untouched(found->second, file)) return found->second.checksum;
  }
  file.checksum = compute_checksum(file);
  const std::scoped_lock lock(known.mutex);
  return (known.files[file.path] = file).checksum;
}

// Links to files are followed, as a Hugging Face cache needs. Links to folders could make a circle.
void add_named(const fs::path& path, WallClock::time_point started, std::set<std::string>& paths) {
  const std::optional<FileStamp> file = look_at(path);
  if (!file) return;
  paths.insert(path);
  if (fs::is_directory(path)) {
    for (const std::string& name : names_in(path)) {
      if (!fs::is_symlink(path / name) || !fs::is_directory(path / name)) add_named(path / name, started, paths);
    }
  } else if (std::chrono::nanoseconds(std::min(file->modified_ns, file->changed_ns)) > started.time_since_epoch()) {
    fail("{} has changed since the worker started", path.string());
  }
}

// Compilers' caches, such as Triton's, write a library again while a process has it mapped.
bool maps_equal_bytes(pid_t pid, const ProcessMapping& mapping, const FileStamp& file) {
  const auto mapped = look_at(formatted("/proc/{}/map_files/{:x}-{:x}", pid, mapping.start, mapping.end));
  return mapped && mapped->bytes == file.bytes && compute_checksum(*mapped) == checksum_of(file);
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
                                          WallClock::time_point started) {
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
    if (stamp->bytes <= kMaxHashedBytes) stamp->checksum = checksum_of(*stamp);
    stamps.push_back(std::move(*stamp));
  }
  return stamps;
}

std::string how_changed(const FileStamp& stamp) {
  const std::optional<FileStamp> now = look_at(stamp.path);
  if (!now) return "is gone";
  if (untouched(stamp, *now)) return {};
  if (stamp.bytes != now->bytes) return "has changed";
  if (stamp.checksum.empty()) {
    return stamp.modified_ns == now->modified_ns ? "" : "has another modification time, and is too large to compare";
  }
  try {
    return stamp.checksum == checksum_of(*now) ? "" : "has changed";
  } catch (const std::runtime_error& error) {
    return formatted("cannot be checked: {}", error.what());
  }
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
