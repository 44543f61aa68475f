#include "supervisor/process/redirection.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>

#include "base/background.h"
#include "base/error.h"
#include "ipc/moves.h"
#include "ipc/preload_protocol.h"
#include "supervisor/process/account.h"
#include "supervisor/process/held_calls.h"
#include "supervisor/process/procfs.h"
#include "supervisor/process/remote_calls.h"
#include "supervisor/process/rename_by_copy.h"

namespace stoker {
namespace {

std::vector<sock_filter> redirecting_filter(CallsToHold which) {
  using held::kAllow, held::kHold, held::load, held::skip_unless;
  std::vector<int> calls;
  if (which.connect) calls.push_back(SYS_connect);
  if (which.unlink) calls.insert(calls.end(), {SYS_unlink, SYS_unlinkat});
  if (which.rename) calls.insert(calls.end(), {SYS_rename, SYS_renameat, SYS_renameat2});
  std::vector<sock_filter> steps = held::begin_filter();
  for (const int call : calls) {
    steps.insert(steps.end(), {skip_unless(BPF_JEQ, call, 4), load(held::kUpperHalfOfFirstArgument),
                               skip_unless(BPF_JEQ, kByLibrary, 1), kAllow, kHold});
  }
  steps.push_back(kAllow);
  return steps;
}

// On a thread of its own, since the call may wait, and with the caller's ids. `make_call` gives 0 or an errno.
void call_instead(const UniqueFd& calls, const seccomp_notif& call, std::function<int()> make_call) {
  run_in_background([calls = std::make_shared<UniqueFd>(duplicate(calls.get())), call, make_call = std::move(make_call),
                     ids = credentials_of(static_cast<pid_t>(call.pid))] {
    try {
      held::finish(*calls, call, act_as(ids) ? make_call() : EPERM);
    } catch (const std::exception&) {
      held::finish(*calls, call, EIO);
    }
  });
}

bool redirect_connect(const UniqueFd& calls, const seccomp_notif& call) {
  const held::Address address = held::read_address(call);
  sockaddr_un moved{};
  const socklen_t length = find_moved_address(address.get(), address.length, &moved);
  if (length == 0) return false;
  const auto socket = std::make_shared<UniqueFd>(held::copy_descriptor(call, call.data.args[0]));
  if (follows_moves(socket->get()) == 0) return false;
  call_instead(calls, call, [=] {
    return ::connect(socket->get(), reinterpret_cast<const sockaddr*>(&moved), length) == 0 ? 0 : errno;
  });
  return true;
}

// The old name of a socket that has moved belongs to another copy.
bool redirect_unlink(const UniqueFd& calls, const seccomp_notif& call) {
  const bool has_folder = call.data.nr == SYS_unlinkat;
  if (has_folder && static_cast<int>(call.data.args[0]) != AT_FDCWD) return false;
  sockaddr_un moved{};
  if (find_moved_path(held::read_path(call, call.data.args[has_folder ? 1 : 0]).c_str(), &moved) == 0) return false;
  call_instead(calls, call, [moved] { return ::unlink(moved.sun_path) == 0 ? 0 : errno; });
  return true;
}

// Only the folder that it starts at is opened with the init's rights.
struct CallersPath {
  CallersPath(const seccomp_notif& call, int folder, uint64_t address) {
    const fs::path given = held::read_path(call, address);
    const std::string link = given.is_absolute() ? "root" : folder == AT_FDCWD ? "cwd" : formatted("fd/{}", folder);
    start = std::make_shared<UniqueFd>(::open(formatted("/proc/{}/{}", call.pid, link).c_str(), O_PATH | O_CLOEXEC));
    if (*start && !given.empty()) path = path_of(*start) / given.relative_path();
  }

  bool is_in_private_folder() const {
    struct stat folder{};
    struct stat own{};
    return ::stat(path.parent_path().c_str(), &folder) == 0 && ::stat(kOwnFolder, &own) == 0 &&
           folder.st_dev == own.st_dev;
  }

  std::shared_ptr<UniqueFd> start;
  fs::path path;  // empty if the kernel will refuse it
};

// The kernel renames nothing from one mount to another.
bool redirect_rename(const UniqueFd& calls, const seccomp_notif& call) {
  const auto& arguments = call.data.args;
  const auto path = [&](size_t index) {
    return call.data.nr == SYS_rename
               ? CallersPath(call, AT_FDCWD, arguments[index])
               : CallersPath(call, static_cast<int>(arguments[2 * index]), arguments[2 * index + 1]);
  };
  const CallersPath from = path(0);
  const CallersPath to = path(1);
  if (from.path.empty() || to.path.empty() || (!from.is_in_private_folder() && !to.is_in_private_folder()))
    return false;
  const unsigned flags = call.data.nr == SYS_renameat2 ? arguments[4] : 0;
  call_instead(calls, call, [=] { return rename_by_copy(from.path, to.path, flags); });
  return true;
}

}  // namespace

UniqueFd hold_calls(pid_t pid, CallsToHold which) {
  RemoteCalls process(pid);
  const std::vector<sock_filter> steps = redirecting_filter(which);
  const std::array<uint64_t, 2> program{steps.size(), process.push(std::as_bytes(std::span(steps)))};  // a sock_fprog
  const uint64_t address = process.push(std::as_bytes(std::span(program)));
  const auto install = [&](unsigned flags) {
    constexpr unsigned kAllThreads = SECCOMP_FILTER_FLAG_TSYNC | SECCOMP_FILTER_FLAG_TSYNC_ESRCH;
    return process.call("install a seccomp filter", SYS_seccomp,
                        {SECCOMP_SET_MODE_FILTER, flags | kAllThreads, address});
  };
  uint64_t listener = 0;
  try {
    listener = install(held::kFlags | held::kUninterrupted);
  } catch (const Error&) {
    listener = install(held::kFlags);
  }
  UniqueFd calls = held::copy_descriptor(pid, listener);
  if (!calls) fail("process {} has ended", pid);
  process.call("close a descriptor", SYS_close, {listener});
  return calls;
}

// A call that cannot be examined must not reach another copy.
void redirect_calls(UniqueFd calls) {
  held::serve(std::move(calls), [](const UniqueFd& source, const seccomp_notif& call) {
    try {
      if (call.data.nr == SYS_connect) return redirect_connect(source, call);
      const bool unlinks = call.data.nr == SYS_unlink || call.data.nr == SYS_unlinkat;
      return unlinks ? redirect_unlink(source, call) : redirect_rename(source, call);
    } catch (const std::exception&) {
      held::finish(source, call, ENOBUFS);
      return true;
    }
  });
}

}  // namespace stoker
