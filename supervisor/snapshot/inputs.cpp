#include "supervisor/snapshot/inputs.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <map>

#include "base/text.h"
#include "base/units.h"
#include "supervisor/snapshot/stamps.h"

namespace stoker {
namespace {

using namespace std::string_view_literals;

// The C library reads the first three again when they change, and they name the host.
constexpr std::array kNeverInputs{"/etc/hosts"sv, "/etc/resolv.conf"sv, "/etc/hostname"sv, "/var/log"sv};
constexpr std::array kCacheNames{"/.cache/"sv, "/var/cache/"sv, "/.triton/"sv,       "/.nv/"sv,
                                 "/.cupy/"sv,  "/.npm/_logs"sv, "/torchinductor_"sv, "/node-compile-cache"sv};
constexpr std::array kPackageNames{"/site-packages/"sv, "/dist-packages/"sv, "/node_modules/"sv, "/lib/python3"sv};
constexpr std::array kWeightsEndings{".safetensors"sv, ".gguf"sv, ".pt"sv,     ".pth"sv, ".ckpt"sv,
                                     ".onnx"sv,        ".h5"sv,   ".tflite"sv, ".npz"sv};
constexpr std::array kCodeEndings{".py"sv, ".so"sv, ".js"sv, ".mjs"sv, ".cjs"sv, ".sh"sv, ".rb"sv, ".jar"sv};
constexpr std::array kSystemSockets{"/nscd/"sv, "/systemd/"sv, "/dbus/"sv, "/sss/"sv, "/.X11-unix/"sv, "nvidia"sv};
// These ask a web server for newer files, which then become inputs, or send it statistics.
constexpr std::array kPackagesThatCallHome{"/huggingface_hub/"sv, "/onnxruntime/"sv};

// A file that was never opened matters by its contents only if it could be source code, whose time Python compares.
constexpr uint64_t kLargestUnreadBytes = 16 * kMiB;

bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

bool contains_any(std::string_view path, const auto& parts) {
  return std::ranges::any_of(parts, [path](std::string_view part) { return contains(path, part); });
}

bool ends_with_any(std::string_view path, const auto& endings) {
  return std::ranges::any_of(endings, [path](std::string_view ending) { return path.ends_with(ending); });
}

bool is_under_any(std::string_view path, const auto& folders) {
  return std::ranges::any_of(folders, [path](std::string_view folder) { return has_path_prefix(path, folder); });
}

std::string parent_of(const std::string& path) { return path.substr(0, std::max<size_t>(path.rfind('/'), 1)); }
std::string_view last_name(std::string_view path) { return path.substr(path.rfind('/') + 1); }

// Six or more letters and digits in a row, of which one is no small letter; or Python's own prefixes.
bool looks_random(std::string_view name) {
  size_t run = 0;
  bool mixed = false;
  for (const unsigned char letter : name) {
    run = std::isalnum(letter) != 0 || letter == '_' ? run + 1 : 0;
    mixed = run > 0 && (mixed || std::isdigit(letter) != 0 || std::isupper(letter) != 0);
    if (run >= 6 && (mixed || name.starts_with("tmp") || name.starts_with("pymp-"))) return true;
  }
  return false;
}

class InputFinder {
 public:
  InputFinder(const std::vector<Access>& accesses, const InputRules& rules, Reading reading)
      : rules_(rules), reading_(reading) {
    for (const Access& access : accesses) accesses_[access.path] = &access;
  }

  Inputs find() {
    for (const auto& [path, access] : accesses_) {
      if (is_temporary(*access)) inputs_.temporary.push_back(path);
    }
    for (const auto& [path, access] : accesses_) {
      if ((access->how & Access::kConnect) != 0) {
        if (is_service(path)) add({path}, FileStamp::Kind::kService);
      } else if (may_be_input(*access)) {
        consider(*access);
      }
    }
    return std::move(inputs_);
  }

 private:
  bool is_temporary(const Access& access) const {
    const bool made_unasked = access.mode == 0 && access.before == 0;
    return (access.first_change & Access::kTemporary) != 0 && made_unasked && looks_random(last_name(access.path)) &&
           std::ranges::count(rules_.temporary_folders, parent_of(access.path)) > 0 && !is_cache(access.path) &&
           look_at(access.path);
  }

  bool is_service(const std::string& path) const {
    if (is_ignored(path)) return false;
    if (!path.starts_with(kTcpServices)) return !contains_any(path, kSystemSockets);
    const auto calls_home = [](const auto& entry) { return contains_any(entry.first, kPackagesThatCallHome); };
    const bool is_web = std::ranges::count(rules_.web_ports, last_name(path)) > 0;
    return last_name(path) != "53" && !(is_web && std::ranges::any_of(accesses_, calls_home));
  }

  bool is_ignored(const std::string& path) const {
    return std::ranges::any_of(rules_.ignored, [&](const std::string& pattern) { return matches_path(pattern, path); });
  }

  // Models and whole Python environments are kept in cache folders too.
  bool is_cache(const std::string& path) const {
    if (contains(path, "/__pycache__")) return true;
    const auto in_cache = [this](const std::string& inner) {
      return contains_any(inner + '/', kCacheNames) || is_under_any(inner, rules_.caches);
    };
    if (!in_cache(path) || (has_path_prefix(path, rules_.cwd) && in_cache(rules_.cwd))) return false;
    const bool in_hub = contains(path, "/models--") && !contains(path, "/.locks/") && !contains(path, "/.no_exist");
    return !in_hub && !ends_with_any(path, kWeightsEndings) && !contains_any(path, kPackageNames);
  }

  // SQLite's -shm file is an index that even readers write to. /dev/shm is private, apart from the host's folders.
  bool may_be_input(const Access& access) const {
    const std::string path =
        contains(access.path, "/..") ? fs::path(access.path).lexically_normal().native() : access.path;
    if (path.starts_with("/dev/shm/") && !fs::is_directory(path.substr(0, path.find('/', "/dev/shm/"sv.size()))))
      return false;
    if (access.mode != 0 && !S_ISREG(access.mode) && !S_ISDIR(access.mode)) return false;
    if (access.changed_it() && (path.ends_with("-shm") || path.ends_with(".pid"))) return false;
    return !is_under_any(path, kNeverInputs) && !is_under_any(path, inputs_.temporary) && !is_cache(path) &&
           !is_ignored(path);
  }

  void consider(const Access& access) {
    const std::optional<FileStamp> now = look_at(access.path);
    if (!is_as_first_seen(access, now) && !changed_by_program(access.path)) refuse(access.path);
    std::error_code no_link;
    if ((access.how & Access::kReadLink) != 0 && fs::is_symlink(access.path, no_link)) {
      add({access.path}, FileStamp::Kind::kLink);
    }
    if (!now) {
      if (access.before != 0) add({access.path}, FileStamp::Kind::kMissing);
    } else if (fs::is_directory(access.path)) {
      consider_folder(access, *now);
    } else if (!access.changed_it()) {
      const bool matters = (access.how & Access::kRead) != 0 || now->bytes <= kLargestUnreadBytes;
      const bool readable = ::access(access.path.c_str(), R_OK) == 0;
      add(*now, matters && readable ? FileStamp::Kind::kContents : FileStamp::Kind::kExists);
    } else if (would_be_read(access)) {
      add(*now, FileStamp::Kind::kContents);
    }
  }

  void consider_folder(const Access& access, FileStamp folder) {
    const bool listed =
        (access.how & (Access::kRead | Access::kImport)) != 0 && ::access(access.path.c_str(), R_OK) == 0;
    if (!listed || fs::canonical(access.path) != access.path) add(folder, FileStamp::Kind::kExists);
    if (!listed) return;
    for (const std::string& pattern : rules_.ignored) {
      const std::string fixed_part = parent_of(pattern.substr(0, pattern.find_first_of("*?[")));
      if (has_path_prefix(access.path, fixed_part)) folder.ignored.push_back(pattern);
    }
    if ((access.how & Access::kRead) == 0) folder.kind = FileStamp::Kind::kModules;
    if (S_ISDIR(access.mode) && folder.modified_ns != access.modified_ns) check_names(access, folder);
    add(folder, folder.kind);
  }

  void check_names(const Access& access, const FileStamp& folder) const {
    const std::vector<std::string_view> listed = split(access.names, '/');
    const std::set<std::string_view> then(listed.begin(), listed.end());
    for (const std::string& name : names_in(folder)) {
      const std::string path = fs::path(folder.path) / name;
      if (!then.contains(name) && !changed_by_program(path) && !is_cache(path)) refuse(folder.path);
    }
    for (const std::string_view name : then) {
      const std::string path = fs::path(folder.path) / name;
      const bool of_its_kind = folder.kind == FileStamp::Kind::kContents || name.ends_with(".py");
      const bool counts = of_its_kind && !is_noise(name) && may_be_input({path});
      if (counts && !fs::exists(fs::symlink_status(path)) && !changed_by_program(path)) refuse(folder.path);
    }
  }

  // Whether a fresh start would read a file that this one has written, or whether it is only a log or other output. It
  // may have gone unread only because it was missing or empty, as a journal is at the first start.
  bool would_be_read(const Access& access) const {
    const bool is_log = is_log_name(last_name(access.path));
    const bool begun_afresh = (access.before & Access::kRead) == 0 && (access.first_change & Access::kReplace) != 0;
    if ((access.how & Access::kRead) != 0) return !is_log || !begun_afresh;
    if (access.before != 0 && access.bytes == 0) return true;
    const auto folder = accesses_.find(parent_of(access.path));
    if (folder == accesses_.end() || (folder->second->how & Access::kRead) == 0) return false;
    return !is_log || !contains(folder->second->names, ".py/");
  }

  static bool is_as_first_seen(const Access& access, const std::optional<FileStamp>& now) {
    if (!now || access.mode == 0) return !now && access.mode == 0;
    return now->inode == access.inode &&
           (S_ISDIR(access.mode) || (now->bytes == access.bytes && now->modified_ns == access.modified_ns));
  }

  // Under this name or its real one, or by putting another folder in the place of one above it.
  bool changed_by_program(const std::string& path) const {
    const auto changed = [this](const std::string& name) -> const Access* {
      const auto found = accesses_.find(name);
      return found != accesses_.end() && found->second->changed_it() ? found->second : nullptr;
    };
    std::error_code unreadable;
    if (changed(path) != nullptr || changed(fs::weakly_canonical(path, unreadable)) != nullptr) return true;
    for (std::string folder = parent_of(path); folder != "/"; folder = parent_of(folder)) {
      const Access* above = changed(folder);
      if (above != nullptr && !is_as_first_seen(*above, look_at(folder))) return true;
    }
    return false;
  }

  [[noreturn]] static void refuse(const std::string& path) { fail("{} has changed since the worker started", path); }

  void add(FileStamp stamp, FileStamp::Kind kind) {
    stamp.kind = kind;
    const bool is_file = kind == FileStamp::Kind::kContents && stamp.bytes > 0;
    if (reading_ == Reading::kAll || !is_file) {
      stamp.checksum = checksum_of(stamp);
    } else if (reading_ == Reading::kOwnSmallFiles && !is_installed(stamp.path)) {
      stamp.checksum = quick_checksum_of(stamp);
    }
    inputs_.files.push_back(std::move(stamp));
  }

  const InputRules& rules_;
  Reading reading_;
  std::map<std::string, const Access*> accesses_;
  Inputs inputs_;
};

bool holds_code(const FileStamp& folder) {
  try {
    return std::ranges::any_of(names_in(folder), [](const auto& name) { return ends_with_any(name, kCodeEndings); });
  } catch (const Error&) {
    return false;  // it has just gone
  }
}

// Removing a file, renaming one or making a folder writes to no file, so it is never seen. The worker is suspected of
// those, unless it is code that they have changed, or a whole folder has gone.
bool is_suspect(const FileStamp& input, const WriteWatcher& writes) {
  if (ends_with_any(input.path, kCodeEndings)) return false;
  if (!writes.saw_all()) return true;
  const std::optional<FileStamp> now = look_at(input.path);
  if (!now) return input.kind != FileStamp::Kind::kMissing && look_at(parent_of(input.path));
  std::error_code gone;
  return fs::is_directory(input.path, gone) && !holds_code(*now);
}

}  // namespace

bool is_installed(const std::string& path) {
  const bool of_system = has_path_prefix(path, "/usr/lib") || has_path_prefix(path, "/lib");
  return of_system || contains_any(path, kPackageNames);
}

Inputs find_inputs(const std::vector<Access>& accesses, const InputRules& rules, Reading reading) {
  try {
    return InputFinder(accesses, rules, reading).find();
  } catch (const fs::filesystem_error& error) {
    fail("{}", error.what());
  }
}

std::string why_not_comparable(const std::vector<FileStamp>& inputs) {
  const auto service = std::ranges::find(inputs, FileStamp::Kind::kService, &FileStamp::kind);
  if (service == inputs.end()) return {};
  const std::string& path = service->path;
  const bool is_port = path.starts_with(kTcpServices);
  return formatted(
      "depends on what the program read from {} as it started, which may have changed; if that does not matter, add "
      "\"{}\" to `ignore_files`",
      is_port ? formatted("port {} of {}", last_name(path), last_name(parent_of(path))) : path,
      is_port ? formatted("{}/*/{}", kTcpServices, last_name(path)) : path);
}

bool is_noise(std::string_view name) { return name.starts_with('.') || is_log_name(name); }

std::vector<InputChange> find_changes(const std::vector<FileStamp>& inputs, const WriteWatcher& writes,
                                      bool only_workers) {
  using By = InputChange::By;
  std::vector<InputChange> changes;
  bool skip_others = only_workers;
  for (const FileStamp* touched : touched_among(inputs)) {
    const FileStamp& input = *touched;
    By by = By::kOthers;
    if (!is_installed(input.path)) {
      if (is_suspect(input, writes)) by = By::kUnknown;
      if (writes.wrote(input.path) || writes.wrote_in(input.path))
        by = input.kind == FileStamp::Kind::kModules ? By::kUnknown : By::kWorker;
    }
    if (by == By::kOthers && skip_others) continue;
    std::string how = how_changed(input);
    if (how.empty()) continue;
    std::error_code gone;
    const bool rewritten = input.kind == FileStamp::Kind::kContents && fs::is_regular_file(input.path, gone);
    if (by == By::kOthers && rewritten) skip_others = true;  // the rest of a new model need not be read
    changes.push_back({input.path, std::move(how), by, rewritten});
  }
  return changes;
}

}  // namespace stoker
