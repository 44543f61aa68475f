#include "supervisor/snapshot/stamps.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "base/hash.h"
#include "base/parallel.h"
#include "base/text.h"
#include "base/units.h"
#include "supervisor/process/procfs.h"
#include "supervisor/snapshot/checksum.h"

namespace stoker {
namespace {

using Kind = FileStamp::Kind;

int64_t to_ns(const timespec& time) { return time.tv_sec * int64_t{1'000'000'000} + time.tv_nsec; }

// On another host every file's stamp differs, and would at every recovery.
class KnownChecksums {
 public:
  // Never destroyed: a cancelled task's thread may be here at exit.
  static KnownChecksums& instance() {
    static KnownChecksums& known = *new KnownChecksums;
    return known;
  }

  void keep_in(const fs::path& file) {
    const std::scoped_lock lock(mutex_);
    file_ = file;
  }

  std::string find(const FileStamp& file) {
    const std::scoped_lock lock(mutex_);
    const std::string key = key_of(file);
    if (const auto found = checksums_.find(key); found != checksums_.end()) return found->second;
    if (file.bytes < kLargeBytes) return {};
    const std::string lines = read_if_present(file_);
    const std::string_view checksum = value_after(lines, key);
    return checksum.size() == kChecksumDigits ? checksums_[key] = checksum : "";
  }

  // The file is a convenience, so a failure to write it is none. When it is full it begins again.
  void add(const FileStamp& file, const std::string& checksum) {
    const std::scoped_lock lock(mutex_);
    if (checksums_.size() >= kMostInMemory) checksums_.clear();
    checksums_[key_of(file)] = checksum;
    if (file.bytes < kLargeBytes) return;
    const UniqueFd lines(::open(file_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
    if (!lines || (size_of(lines.get()) > kMiB && ::ftruncate(lines.get(), 0) != 0)) return;
    const std::string line = formatted("{}{}\n", key_of(file), checksum);
    std::ignore = ::write(lines.get(), line.data(), line.size());
  }

 private:
  static constexpr uint64_t kLargeBytes = 4 * kMiB;
  static constexpr size_t kMostInMemory = 500'000;
  static constexpr size_t kChecksumDigits = 32;

  static std::string key_of(const FileStamp& file) {
    return formatted("{} {} {} {} ", file.inode, file.bytes, file.modified_ns, file.changed_ns);
  }

  std::mutex mutex_;
  fs::path file_;
  std::map<std::string, std::string> checksums_;
};

// A file of one block is not worth the threads.
std::string read_for_checksum(const FileStamp& file) {
  if (file.bytes > kBlockBytes) return checksum_files({{file.path, file.bytes}}).front();
  RunningChecksum checksum;
  std::string block(file.bytes, '\0');
  read_exactly_at(open_file(file.path, O_RDONLY).get(), std::as_writable_bytes(std::span(block)), 0, file.path);
  if (!block.empty()) checksum.add(block);
  return checksum.finish();
}

bool is_python_file(const fs::path& path) {
  static const std::set<std::string> kEndings{".py",        ".pyc",      ".so",  ".pth",
                                              ".dist-info", ".egg-info", ".egg", ".egg-link"};
  return kEndings.contains(path.extension());
}

// A package needs no __init__.py.
bool is_importable(const fs::directory_entry& entry) {
  if (is_python_file(entry)) return true;
  std::error_code no_folder;
  for (fs::directory_iterator inner(entry, no_folder), end; inner != end; inner.increment(no_folder)) {
    if (is_python_file(*inner)) return true;
  }
  return false;
}

// Format 1 has no inodes.
bool untouched(const FileStamp& then, const FileStamp& now) {
  if (then.kind == Kind::kExists) return then.inode == now.inode;
  return then.bytes == now.bytes && then.modified_ns == now.modified_ns && then.changed_ns == now.changed_ns &&
         (then.inode == now.inode || then.inode == 0);
}

}  // namespace

std::optional<FileStamp> look_at(const std::string& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0 || (!S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode))) return std::nullopt;
  return FileStamp{.path = path,
                   .bytes = S_ISREG(status.st_mode) ? static_cast<uint64_t>(status.st_size) : 0,
                   .modified_ns = to_ns(status.st_mtim),
                   .changed_ns = to_ns(status.st_ctim),
                   .inode = status.st_ino};
}

// A process that has entered a folder through a link stays in it, so the folder's real path counts.
std::string checksum_of(const FileStamp& stamp) {
  if (stamp.kind == Kind::kMissing || stamp.kind == Kind::kService) return {};
  std::error_code is_no_link;
  if (stamp.kind == Kind::kLink) return hash_text(fs::read_symlink(stamp.path, is_no_link).native()).hex();
  const bool is_folder = fs::is_directory(stamp.path);
  if (stamp.kind == Kind::kExists) return hash_text(is_folder ? fs::canonical(stamp.path).native() : "").hex();
  if (is_folder) {
    const std::set<std::string> names = names_in(stamp);
    return hash_text(join({names.begin(), names.end()}, "/")).hex();
  }
  std::string checksum = KnownChecksums::instance().find(stamp);
  if (checksum.empty()) {
    checksum = read_for_checksum(stamp);
    KnownChecksums::instance().add(stamp, checksum);
  }
  return checksum;
}

std::string quick_checksum_of(const FileStamp& stamp) {
  constexpr uint64_t kQuickBytes = 16 * kMiB;
  return stamp.bytes <= kQuickBytes ? checksum_of(stamp) : KnownChecksums::instance().find(stamp);
}

bool is_untouched(const FileStamp& stamp) {
  if (stamp.kind == Kind::kService) return true;
  if (stamp.kind == Kind::kLink) return stamp.checksum == checksum_of(stamp);
  const std::optional<FileStamp> now = look_at(stamp.path);
  return stamp.kind == Kind::kMissing ? !now : now && untouched(stamp, *now);
}

std::vector<const FileStamp*> touched_among(const std::vector<FileStamp>& stamps) {
  constexpr size_t kBatch = 1000;  // fewer are not worth a thread
  static const int threads = usable_cores();
  std::vector<const FileStamp*> touched(stamps.size());
  parallel_for(divide_up(stamps.size(), kBatch), threads, [&](size_t batch, int /*thread*/) {
    for (size_t i = batch * kBatch; i < std::min(stamps.size(), (batch + 1) * kBatch); ++i)
      touched[i] = is_untouched(stamps[i]) ? nullptr : &stamps[i];
  });
  std::erase(touched, nullptr);
  return touched;
}

std::string how_changed(const FileStamp& stamp) {
  if (stamp.kind == Kind::kService) return {};
  if (stamp.kind == Kind::kLink) return stamp.checksum == checksum_of(stamp) ? "" : "leads somewhere else";
  std::optional<FileStamp> now = look_at(stamp.path);
  if (stamp.kind == Kind::kMissing) return now ? "has appeared" : "";
  if (!now) return stamp.bytes == 0 && stamp.path.ends_with("-wal") ? "" : "is gone";  // SQLite removes an empty log
  if (untouched(stamp, *now)) return {};
  if (stamp.kind == Kind::kContents && stamp.bytes != now->bytes) return "has changed";
  if (stamp.checksum.empty()) {
    const bool as_in_format_1 = stamp.inode == 0 && stamp.modified_ns == now->modified_ns;
    return as_in_format_1 ? "" : "has been touched, and has no checksum to go by";
  }
  now->kind = stamp.kind;
  now->ignored = stamp.ignored;
  try {
    return stamp.checksum == checksum_of(*now) ? "" : "has changed";
  } catch (const std::runtime_error& error) {
    return formatted("cannot be checked: {}", error.what());
  }
}

void remember_checksums_in(const fs::path& file) { KnownChecksums::instance().keep_in(file); }

// Python's byte code, tools' dot files and sockets come and go without the program's changing. Beside Python code logs
// do not count either; in other folders a log may be a database's.
std::set<std::string> names_in(const FileStamp& folder) {
  std::set<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder.path, error), end; entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    const auto matches = [&](const std::string& pattern) { return matches_path(pattern, entry->path()); };
    std::error_code vanished;
    if (name.starts_with('.') || name == "__pycache__" || entry->is_socket(vanished)) continue;
    if (folder.kind == Kind::kModules && !is_importable(*entry)) continue;
    if (std::ranges::none_of(folder.ignored, matches)) names.insert(name);
  }
  if (error) fail("cannot read the folder {}: {}", folder.path, error.message());
  if (std::ranges::any_of(names, [](const std::string& name) { return name.ends_with(".py"); })) {
    std::erase_if(names, is_log_name);
  }
  return names;
}

bool matches_path(const std::string& pattern, const std::string& path) {
  return has_path_prefix(path, pattern) || ::fnmatch(pattern.c_str(), path.c_str(), FNM_LEADING_DIR) == 0;
}

bool is_log_name(std::string_view name) {
  const std::vector<std::string_view> parts = split(name, '.');
  const auto says_log = [](std::string_view part) { return part == "log" || part.ends_with("_log"); };
  if (name.ends_with(".py")) return false;
  return std::ranges::any_of(parts, says_log) || name.ends_with(".out") || name.ends_with(".err") ||
         name.ends_with(".pid");
}

}  // namespace stoker
