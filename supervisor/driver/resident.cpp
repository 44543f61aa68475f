#include "supervisor/driver/resident.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "base/background.h"
#include "base/error.h"
#include "base/install.h"

namespace stoker {

Resident::Resident(const std::string& program, std::vector<std::string> arguments, int socket) {
  std::string path = own_program(program);
  std::vector<char*> argv{path.data()};
  for (std::string& argument : arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, socket, kResidentFd);
  ::posix_spawn_file_actions_addclosefrom_np(&actions, kResidentFd + 1);
  // In a session of its own, a Ctrl-C cannot end it in the middle of a call.
  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);

  const int error = ::posix_spawn(&pid_, path.c_str(), &actions, &attributes, argv.data(), environ);
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail("cannot start {}: {}", path, errno_text(error));
}

Resident::~Resident() {
  ::kill(pid_, SIGKILL);
  // The driver's teardown takes tens of milliseconds, and a process that is stuck inside it may never end.
  clean_up_in_background([pid = pid_] { TEMP_FAILURE_RETRY(::waitpid(pid, nullptr, 0)); });
}

}  // namespace stoker
