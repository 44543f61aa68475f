#include "supervisor/process/init_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <future>

#include "base/background.h"
#include "base/error.h"
#include "base/install.h"
#include "base/text.h"
#include "supervisor/process/init_protocol.h"
#include "supervisor/process/namespaces.h"

namespace stoker {
namespace {

// A session of its own, every signal blocked and at its default, and no descriptor but `control` and standard error.
class CleanSlate {
 public:
  explicit CleanSlate(int control) {
    ::posix_spawn_file_actions_init(&actions_);
    ::posix_spawn_file_actions_adddup2(&actions_, control, init::kControlFd);
    ::posix_spawn_file_actions_addopen(&actions_, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    ::posix_spawn_file_actions_addopen(&actions_, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    ::posix_spawn_file_actions_addclosefrom_np(&actions_, init::kControlFd + 1);
    sigset_t all;
    ::sigfillset(&all);
    ::posix_spawnattr_init(&attributes_);
    ::posix_spawnattr_setsigmask(&attributes_, &all);
    ::posix_spawnattr_setsigdefault(&attributes_, &all);
    ::posix_spawnattr_setflags(&attributes_, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
  }
  CleanSlate(CleanSlate&&) = delete;
  ~CleanSlate() {
    ::posix_spawnattr_destroy(&attributes_);
    ::posix_spawn_file_actions_destroy(&actions_);
  }

  Child spawn(const fs::path& program, const char* flag) const {
    const std::array<const char*, 3> argv{program.c_str(), flag, nullptr};
    std::vector<char*> env;
    for (char** setting = environ; *setting != nullptr; ++setting) {
      if (split(*setting, '=').front() != kApiKeyVariable) env.push_back(*setting);
    }
    env.push_back(nullptr);
    pid_t pid = 0;
    const int code = ::posix_spawn(&pid, argv[0], &actions_, &attributes_, const_cast<char**>(argv.data()), env.data());
    if (code != 0) fail("cannot run {}: {}", program.string(), errno_text(code));
    return Child(pid);
  }

 private:
  posix_spawn_file_actions_t actions_{};
  posix_spawnattr_t attributes_{};
};

}  // namespace

std::map<std::string, std::string> inherited_environment() {
  std::map<std::string, std::string> env;
  for (char** each = environ; *each != nullptr; ++each) {
    const std::string_view setting = *each;
    const size_t equals = setting.find('=');
    if (equals != std::string_view::npos) env.emplace(setting.substr(0, equals), setting.substr(equals + 1));
  }
  env.erase(std::string(kApiKeyVariable));
  return env;
}

Child::~Child() {
  if (pid_ != 0) clean_up_in_background([pid = pid_] { Child(pid).reap(); });
}

bool Child::reap() {
  int status = 0;
  const pid_t pid = std::exchange(pid_, 0);
  TEMP_FAILURE_RETRY(::waitpid(pid, &status, 0));
  return WIFEXITED(status);
}

// It has no name, so only those who may look into the process can reach it.
FdPair make_output_pipe() {
  FdPair pipe = make_pipe();
  ::fchmod(pipe.second.get(), 0666);
  return pipe;
}

InitProcess spawn_init(const Launch& surroundings) {
  const fs::path program = own_program("stoker-init");
  const bool private_network = surroundings.isolated && surroundings.private_network;
  FdPair control = make_socket_pair();
  const CleanSlate slate(control.second.get());
  InitProcess started{.control = std::move(control.first)};
  // Namespaces belong to threads, so one is given up to them.
  std::async(std::launch::async, [&] {
    if (surroundings.isolated) enter_namespaces(private_network);
    for (int i = 0; i < surroundings.channels; ++i) started.channels.push_back(make_socket_pair());
    started.child = slate.spawn(program, private_network ? init::kPrivateNetworkFlag : nullptr);
  }).get();
  return started;
}

}  // namespace stoker
