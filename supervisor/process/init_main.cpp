// stoker-init: the parent of one instance's processes. It starts what its Sandbox asks for, reaps orphans, and kills
// everything when the Sandbox says so or the supervisor dies. It is pid 1 if it has namespaces, and otherwise a
// subreaper. It starts with every signal blocked and keeps them so.

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "base/error.h"
#include "ipc/channel.h"
#include "ipc/preload_protocol.h"
#include "supervisor/process/access_watcher.h"
#include "supervisor/process/init_protocol.h"
#include "supervisor/process/namespaces.h"
#include "supervisor/process/procfs.h"
#include "supervisor/process/redirection.h"

namespace stoker::init {
namespace {

// By the system call, because the C library will not touch the two signals that it keeps for itself.
void reset_signals() {
  const std::array<uint64_t, 4> default_action{};
  for (int number = 1; number < NSIG; ++number) {
    ::syscall(SYS_rt_sigaction, number, default_action.data(), nullptr, sizeof(uint64_t));
  }
  sigset_t none;
  ::sigemptyset(&none);
  ::sigprocmask(SIG_SETMASK, &none, nullptr);
}

UniqueFd moved_above(const UniqueFd& fd, size_t count) {
  UniqueFd moved(::fcntl(fd.get(), F_DUPFD_CLOEXEC, static_cast<int>(count)));
  if (!moved) fail_errno("cannot copy a descriptor");
  return moved;
}

// /dev/null is opened here because CRIU cannot dump a file that was opened in another mount namespace.
void place_descriptors(std::vector<UniqueFd>& fds) {
  for (UniqueFd& fd : fds) {
    if (!fd) fd = open_file("/dev/null", O_RDWR);
    fd = moved_above(fd, fds.size());
  }
  for (size_t i = 0; i < fds.size(); ++i) ::dup2(fds[i].get(), static_cast<int>(i));
}

// Sends the init the descriptor that this process's accesses will arrive on, or else the reason why there is none.
void offer_accesses(UniqueFd socket) {
  Frame offer;
  try {
    offer.fds.push_back(report_accesses());
  } catch (const Error& error) {
    offer.payload = error.what();
  }
  Channel(std::move(socket)).send(std::move(offer));
}

// It goes last, because a sanitizer's runtime must come first.
void add_preloaded_library(const std::string& library) {
  const char* others = std::getenv("LD_PRELOAD");
  const std::string list = others == nullptr ? library : formatted("{}:{}", others, library);
  ::setenv("LD_PRELOAD", list.c_str(), 1);
}

[[noreturn]] void become(Spawn& spawn, const Options& options, bool isolated) {
  const std::string& program = spawn.argv[0];
  const std::string as_user = spawn.user.empty() ? "" : " as user " + spawn.user;
  ::setsid();
  reset_signals();
  place_descriptors(spawn.fds);
  if (isolated && !spawn.is_tool) hide_io_uring();
  // Here and not around the init, for CRIU saves only those namespaces that it is not in itself.
  if (options.copyable && ::unshare(CLONE_NEWIPC) != 0) fail_errno("cannot create an IPC namespace");
  try {
    if (!spawn.user.empty()) (spawn.is_tool ? change_user_keeping_capabilities : drop_privileges)(spawn.credentials);
  } catch (const Error& error) {
    fail("cannot run {}{}: {}", program, as_user, error.what());
  }
  // After the change of user, which clears it. Not in a namespace, where the kernel sees to it, and where CRIU would
  // restore the setting under another parent.
  if (!isolated) ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (!options.inherits_env) ::clearenv();
  for (std::string& setting : spawn.env) ::putenv(setting.data());
  for (const std::string& library : {options.slabs, options.preload}) {
    if (!library.empty()) add_preloaded_library(library);
  }
  if (!spawn.cwd.empty() && ::chdir(spawn.cwd.c_str()) != 0) {
    fail_errno("cannot enter the folder {}{}", spawn.cwd, as_user);
  }
  for (const std::string& file : spawn.readable) {
    if (::access(file.c_str(), R_OK) != 0 && errno == EACCES) fail_errno("cannot read {}{}", file, as_user);
  }

  std::vector<char*> argv;
  argv.reserve(spawn.argv.size() + 1);
  for (std::string& argument : spawn.argv) argv.push_back(argument.data());
  argv.push_back(nullptr);
  ::execvp(argv[0], argv.data());
  if (errno == ENOENT && program.find('/') == std::string::npos) fail("cannot run {}: it is not on the PATH", program);
  if (errno == ENOENT && ::access(argv[0], F_OK) == 0) fail("cannot run {}: its interpreter is missing", program);
  fail_errno("cannot run {}{}", program, as_user);
}

class Init {
 public:
  void run(bool private_network) {
    try {
      prepare(private_network);
      while (serve_requests()) {
        notice_deaths();
        if (main_ended_ && tool_ == 0) send_kills();
        await_news();
      }
    } catch (const Error& error) {
      report(Failed{error.kind() == Error::Kind::kBadInput, error.what()});
    } catch (const std::exception& error) {
      report(Failed{false, error.what()});
    }
    kill_everything();
    remove_relayed_sockets();
  }

 private:
  void report(const Report& message) { control_.send(encode(message)); }

  void prepare(bool private_network) {
    ::fcntl(kControlFd, F_SETFD, FD_CLOEXEC);
    sigset_t child_signal;
    ::sigemptyset(&child_signal);
    ::sigaddset(&child_signal, SIGCHLD);
    deaths_.reset(::signalfd(-1, &child_signal, SFD_CLOEXEC | SFD_NONBLOCK));
    if (!deaths_ || ::prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) fail_errno("cannot watch for children");
    if (private_network) raise_loopback();
    report(Ready{isolated_ ? mount_private_folders() : UniqueFd()});
  }

  void await_news() {
    std::array<pollfd, 2> watched{{{control_.fd(), POLLIN}, {deaths_.get(), POLLIN}}};
    ::poll(watched.data(), watched.size(), -1);
    signalfd_siginfo ignored{};
    while (::read(deaths_.get(), &ignored, sizeof ignored) > 0) continue;
  }

  // False when it is time to end.
  bool serve_requests() {
    while (std::optional<Frame> frame = control_.try_receive()) {
      auto request = decode<Request>(std::move(*frame));
      if (std::holds_alternative<Kill>(request)) return false;
      std::visit([this](auto& body) { serve(body); }, request);
    }
    return !control_.peer_gone();
  }

  void serve(Spawn& spawn) {
    if (spawn.is_tool) {
      tool_ = start(spawn, {});
      return;
    }
    if (isolated_) skip_low_pids();
    main_ = start(spawn, options_);
    report(Started{open_pidfd(main_)});
  }

  void serve(const Adopt& adopt) {
    if (isolated_) skip_low_pids();
    main_ = adopt.pid;
    report(Started{open_pidfd(main_)});
  }

  void serve(const Options& options) {
    options_ = options;
    if (!isolated_) return;
    for (std::string* library : {&options_.slabs, &options_.preload}) {
      if (!library->empty()) *library = install_preloaded_library(*library, options.copyable);
    }
  }

  void serve(ListAccesses /*request*/) {
    try {
      report(Accesses{watcher_.accesses()});
    } catch (const Error& error) {
      report(Accesses{.why_none = error.what()});
    }
  }

  void serve(StopWatching /*request*/) { watcher_.give_up("it is no longer watched"); }
  static void serve(const Mount& mount) { (mount.optional ? offer_file : mount_over)(mount.source, mount.target); }
  static void serve(Redirect& redirect) { redirect_calls(std::move(redirect.calls)); }
  void serve(Moved& moved) { moved_ = std::move(moved.listeners); }

  void serve(Relay /*request*/) {
    if (!moved_.empty() && is_alive(main_)) relay_to(std::exchange(moved_, {}), credentials_of(main_));
  }

  static void serve(Kill /*request*/) {}

  void accept_accesses(UniqueFd socket) {
    Frame offer = Channel(std::move(socket)).receive().value_or(Frame{.payload = "it ended as it started"});
    if (offer.fds.empty()) return watcher_.give_up(offer.payload);
    watcher_.start(std::move(offer.fds.front()), isolated_ && !options_.preload.empty());
  }

  pid_t start(Spawn& spawn, const Options& options) {
    FdPair failure = make_pipe();  // closed by a successful exec
    failure.second = moved_above(failure.second, spawn.fds.size());
    FdPair offer = make_socket_pair();
    const pid_t pid = ::fork();
    if (pid < 0) fail_errno("cannot start {}", spawn.argv[0]);
    if (pid == 0) {
      try {
        if (options.watched) offer_accesses(std::move(offer.second));
        become(spawn, options, isolated_);
      } catch (const Error& error) {
        write_all(failure.second.get(), error.what(), "a pipe");
      }
      ::_exit(EXIT_FAILURE);
    }
    offer.second.reset();
    if (options.watched) accept_accesses(std::move(offer.first));
    failure.second.reset();
    std::array<char, PIPE_BUF> text{};
    const ssize_t length = ::read(failure.first.get(), text.data(), text.size());
    if (length > 0) fail_input("{}", std::string_view(text.data(), length));
    return pid;
  }

  // Reaps all but the main process. Its zombie hides other deaths from a wait for any child, but from then on only the
  // tool's matters.
  void notice_deaths() {
    while (!main_ended_ || tool_ != 0) {
      siginfo_t death{};
      ::waitid(main_ended_ ? P_PID : P_ALL, tool_, &death, WEXITED | WNOHANG | WNOWAIT);
      if (death.si_pid == 0) break;
      if (death.si_pid != main_) ::waitpid(death.si_pid, nullptr, 0);
      note(death);
    }
    // An adopted process that dies while it is still the tool's child is reaped there.
    if (main_ != 0 && !main_ended_ && ::kill(main_, 0) != 0 && errno == ESRCH) {
      main_ended_ = true;
      report(Ended{.signal = SIGKILL});
    }
  }

  void note(const siginfo_t& death) {
    const bool is_tool = death.si_pid == tool_;
    if (is_tool) {
      tool_ = 0;
    } else if (death.si_pid != main_ || std::exchange(main_ended_, true)) {
      return;
    }
    const bool exited = death.si_code == CLD_EXITED;
    report(Ended{is_tool, exited ? death.si_status : 0, exited ? 0 : death.si_status});
  }

  void send_kills() const {
    if (isolated_) {
      ::kill(-1, SIGKILL);
    } else {
      for (const pid_t pid : descendants(::getpid())) ::kill(pid, SIGKILL);
    }
  }

  // A process may fork while it is being hunted, but its child becomes ours when it dies.
  void kill_everything() {
    while (true) {
      send_kills();
      siginfo_t death{};
      if (::waitid(P_ALL, 0, &death, WEXITED) != 0) return;
      note(death);
    }
  }

  const bool isolated_ = ::getpid() == 1;
  Channel control_{UniqueFd(kControlFd)};
  UniqueFd deaths_;
  Options options_;
  AccessWatcher watcher_;
  std::vector<MovedListener> moved_;
  pid_t main_ = 0;
  pid_t tool_ = 0;
  bool main_ended_ = false;
};

}  // namespace
}  // namespace stoker::init

int main(int argc, char** argv) {
  stoker::init::Init().run(argc > 1 && std::string_view(argv[1]) == stoker::init::kPrivateNetworkFlag);
}
