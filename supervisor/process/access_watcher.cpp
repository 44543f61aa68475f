#include "supervisor/process/access_watcher.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/openat2.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "ipc/preload_protocol.h"
#include "supervisor/process/call_notes.h"
#include "supervisor/process/held_calls.h"
#include "supervisor/process/services.h"

namespace stoker {
namespace {

constexpr size_t kMaxPaths = 500'000;
constexpr int kNone = -1;

// One path among a system call's arguments. The numbers are positions in the argument list.
struct PathArgument {
  int call = 0;
  int folder = kNone;  // the descriptor that a relative path starts from
  int path = 0;
  uint8_t how = 0;  // 0 if the call's flags decide
};

constexpr PathArgument kPathArguments[] = {
    {SYS_open, kNone, 0},
    {SYS_openat, 0, 1},
    {SYS_openat2, 0, 1},
    {SYS_mkdir, kNone, 0},
    {SYS_mkdirat, 0, 1},
    {SYS_stat, kNone, 0, Access::kLook},
    {SYS_lstat, kNone, 0, Access::kLook},
    {SYS_newfstatat, 0, 1, Access::kLook},
    {SYS_statx, 0, 1, Access::kLook},
    {SYS_access, kNone, 0, Access::kLook},
    {SYS_faccessat, 0, 1, Access::kLook},
    {SYS_faccessat2, 0, 1, Access::kLook},
    {SYS_chdir, kNone, 0, Access::kLook},
    {SYS_readlink, kNone, 0, Access::kReadLink},
    {SYS_readlinkat, 0, 1, Access::kReadLink},
    {SYS_execve, kNone, 0, Access::kRead},
    {SYS_execveat, 0, 1, Access::kRead},
    {SYS_truncate, kNone, 0, Access::kWrite},
    {SYS_creat, kNone, 0, Access::kReplace},
    {SYS_unlink, kNone, 0, Access::kReplace},
    {SYS_unlinkat, 0, 1, Access::kReplace},
    {SYS_rmdir, kNone, 0, Access::kReplace},
    {SYS_symlink, kNone, 1, Access::kReplace},
    {SYS_symlinkat, 1, 2, Access::kReplace},
    {SYS_link, kNone, 1, Access::kReplace},
    {SYS_linkat, 2, 3, Access::kReplace},
    {SYS_rename, kNone, 0, Access::kReplace},
    {SYS_rename, kNone, 1, Access::kReplace},
    {SYS_renameat, 0, 1, Access::kReplace},
    {SYS_renameat, 2, 3, Access::kReplace},
    {SYS_renameat2, 0, 1, Access::kReplace},
    {SYS_renameat2, 2, 3, Access::kReplace},
};

std::vector<sock_filter> make_filter() {
  using held::kAllow, held::kHold, held::load, held::skip_unless;
  std::vector<sock_filter> steps = held::begin_filter();
  // The C library's fstat() is newfstatat() with an empty path. It is frequent, and names nothing.
  steps.insert(steps.end(), {skip_unless(BPF_JEQ, SYS_newfstatat, 4), load(offsetof(seccomp_data, args[3])),
                             skip_unless(BPF_JSET, AT_EMPTY_PATH, 1), kAllow, load(offsetof(seccomp_data, nr))});
  for (const int call : {SYS_newfstatat, SYS_openat, SYS_faccessat, SYS_readlinkat}) {
    steps.insert(steps.end(), {skip_unless(BPF_JEQ, call, 4), load(offsetof(seccomp_data, args[0])),
                               skip_unless(BPF_JEQ, kUnreportedFolder, 1), kAllow, kHold});
  }
  steps.insert(steps.end(), {skip_unless(BPF_JEQ, SYS_connect, 6), load(held::kUpperHalfOfFirstArgument),
                             skip_unless(BPF_JEQ, kByLibrary, 2), load(offsetof(seccomp_data, args[2])),
                             skip_unless(BPF_JSET, 1U << 31, 1), kHold, kAllow});
  for (const PathArgument& argument : kPathArguments) {
    steps.insert(steps.end(), {skip_unless(BPF_JEQ, argument.call, 1), kHold});
  }
  steps.push_back(kAllow);
  return steps;
}

uint8_t how_opened(uint64_t flags, uint64_t mode) {
  if ((flags & O_PATH) != 0 || (flags & O_TMPFILE) == O_TMPFILE) return Access::kLook;
  const bool creates = (flags & O_CREAT) != 0 && (flags & O_EXCL) != 0;
  uint8_t how = (flags & O_ACCMODE) == O_WRONLY ? 0 : Access::kRead;
  if ((flags & O_ACCMODE) != O_RDONLY) how |= Access::kWrite;
  if (creates || (flags & O_TRUNC) != 0) how |= Access::kReplace;
  if (creates && (mode & ACCESSPERMS) == 0600) how |= Access::kTemporary;
  return how;
}

// CUDA's compilers list the temporary folder only to remove their own files, so the other names there do not matter.
bool is_listing_by_compiler(const seccomp_notif& call, uint64_t flags) {
  if ((flags & O_DIRECTORY) == 0) return false;
  std::error_code gone;
  const fs::path program = fs::read_symlink(formatted("/proc/{}/exe", call.pid), gone).filename();
  return program == "nvcc" || program == "nvlink" || program.native().starts_with("ptxas");
}

uint8_t how_used(const seccomp_notif& call, const PathArgument& argument) {
  if (argument.how != 0) return argument.how;
  const auto* rest = &call.data.args[argument.path + 1];
  if (argument.call == SYS_mkdir || argument.call == SYS_mkdirat) {
    return Access::kReplace | ((rest[0] & ACCESSPERMS) == 0700 ? Access::kTemporary : 0);
  }
  if (argument.call != SYS_openat2)
    return is_listing_by_compiler(call, rest[0]) ? uint8_t{Access::kLook} : how_opened(rest[0], rest[1]);
  open_how options{};
  held::read_memory(call, rest[0], {reinterpret_cast<char*>(&options), sizeof options});
  return how_opened(options.flags, options.mode);
}

// Of an absolute path. Empty if it names something of the kernel's own.
std::string tidy_path(std::string path) {
  // ".." stays, because what it means depends on the links before it.
  path += '/';
  for (const std::string_view needless : {"/./", "//"}) {
    for (size_t at = 0; (at = path.find(needless, at)) != std::string::npos;) path.erase(at, needless.size() - 1);
  }
  if (path.size() > 1) path.pop_back();
  const bool is_device = has_path_prefix(path, "/dev") && !path.starts_with("/dev/shm/");
  return is_device || has_path_prefix(path, "/proc") || has_path_prefix(path, "/sys") ? "" : path;
}

// Empty too if it names nothing.
std::string absolute_path(const seccomp_notif& call, int folder, std::string path) {
  if (path.empty()) return {};
  if (path.front() == '/') return tidy_path(std::move(path));
  std::array<char, PATH_MAX> buffer;  // NOLINT(cppcoreguidelines-pro-type-member-init): only what is read is used
  const std::string link =
      folder == AT_FDCWD ? formatted("/proc/{}/cwd", call.pid) : formatted("/proc/{}/fd/{}", call.pid, folder);
  const ssize_t length = ::readlink(link.c_str(), buffer.data(), buffer.size());
  if (length <= 0 || buffer.front() != '/') return {};
  return tidy_path(std::string(buffer.data(), length) + '/' + path);
}

uint8_t how_noted(const CallNote& note) {
  if (note.call == SYS_openat) return Access::kRead;
  return note.call == SYS_readlinkat ? Access::kReadLink : Access::kLook;
}

void copy_look(const CallNote& note, Access& access) {
  access.mode = note.mode;
  access.inode = note.inode;
  access.bytes = note.bytes;
  access.modified_ns = note.modified_ns;
}

void look_at_path(const std::string& path, Access& access) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) return;
  access.mode = status.st_mode;
  access.inode = status.st_ino;
  access.bytes = status.st_size;
  access.modified_ns = status.st_mtim.tv_sec * int64_t{1'000'000'000} + status.st_mtim.tv_nsec;
}

std::string list_names(const std::string& folder) {
  std::string names = "./";
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(::opendir(folder.c_str()), ::closedir);
  while (const dirent* entry = listing ? ::readdir(listing.get()) : nullptr) names.append(entry->d_name).push_back('/');
  return names;
}

}  // namespace

UniqueFd report_accesses() {
  std::vector<sock_filter> steps = make_filter();
  const sock_fprog filter{static_cast<uint16_t>(steps.size()), steps.data()};
  unsigned flags = held::kFlags | held::kUninterrupted;
  for (bool may_gain_privileges = true;;) {
    UniqueFd calls(static_cast<int>(::syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &filter)));
    if (calls) return calls;
    if (errno == EINVAL && (flags & held::kUninterrupted) != 0) {
      flags &= ~held::kUninterrupted;
    } else if (errno == EACCES && std::exchange(may_gain_privileges, false)) {
      ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);  // which the kernel asks of a process without privileges
    } else {
      fail_errno("this host refuses a seccomp filter with a listener");
    }
  }
}

struct AccessWatcher::State {
  void note(const seccomp_notif& call) {
    const std::scoped_lock lock(mutex);
    if (!why_blind.empty()) return;
    try {
      read_notes();  // of the calls before this one
      if (call.data.nr == SYS_connect) note_service(call);
      for (const PathArgument& argument : kPathArguments) {
        if (argument.call != call.data.nr) continue;
        const int folder = argument.folder == kNone ? AT_FDCWD : static_cast<int>(call.data.args[argument.folder]);
        const std::string path = absolute_path(call, folder, held::read_path(call, call.data.args[argument.path]));
        const uint8_t how = how_used(call, argument);
        const bool imports = importing.erase(call.pid) > 0 && how == Access::kRead;
        if (path == kImportAnnouncement) importing.insert(call.pid);
        note(path, imports ? uint8_t{Access::kImport} : how);
      }
    } catch (const std::exception& error) {
      why_blind = error.what();
    }
  }

  void note_service(const seccomp_notif& call) {
    std::string path = service_of(call);
    if (!path.starts_with(kTcpServices)) path = absolute_path(call, AT_FDCWD, path);
    note(path, 0);
    if (!path.empty()) paths[path].how |= Access::kConnect;
  }

  void read_notes() {
    notes.value().read([this](const CallNote& each) { note(tidy_path(each.path), how_noted(each), &each); });
  }

  void note(const std::string& path, uint8_t how, const CallNote* look = nullptr) {
    if (path.empty()) return;
    const auto [entry, is_new] = paths.try_emplace(path);
    if (paths.size() > kMaxPaths) fail("it has used more than {} paths", kMaxPaths);
    Access& access = entry->second;
    if (is_new) access.path = path;
    if (access.mode == 0 && !access.changed_it())
      look == nullptr ? look_at_path(path, access) : copy_look(*look, access);
    const bool lists = S_ISDIR(access.mode) && (how & (Access::kRead | Access::kImport)) != 0;
    if (lists && access.names.empty()) access.names = list_names(path);
    if (!access.changed_it()) (how >= Access::kWrite ? access.first_change : access.before) |= how;
    access.how |= how;
  }

  std::mutex mutex;
  std::optional<CallNotes> notes;
  std::unordered_map<std::string, Access> paths;
  std::unordered_set<uint32_t> importing;  // threads whose next call is the one that they have announced
  std::string why_blind = "it was not watched";
};

AccessWatcher::AccessWatcher() : state_(std::make_shared<State>()) {}

void AccessWatcher::start(UniqueFd calls, bool preloaded) {
  state_->notes.emplace(preloaded);
  state_->why_blind.clear();
  held::serve(std::move(calls), [state = state_](const UniqueFd& /*calls*/, const seccomp_notif& call) {
    state->note(call);
    return false;
  });
}

void AccessWatcher::give_up(const std::string& reason) {
  const std::scoped_lock lock(state_->mutex);
  state_->why_blind = reason;
  state_->paths = {};
  state_->notes.reset();
}

std::vector<Access> AccessWatcher::accesses() const {
  const std::scoped_lock lock(state_->mutex);
  if (!state_->why_blind.empty()) throw Error(state_->why_blind);
  state_->read_notes();
  std::vector<Access> all;
  all.reserve(state_->paths.size());
  for (const auto& [path, access] : state_->paths) all.push_back(access);
  keep_only_outside_services(all);
  return all;
}

}  // namespace stoker
