// Preloaded into Stoker's programs, to give them real faults without a hook in the product.

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

const char* poison = nullptr;
bool is_cpu_copier = false;

constexpr const char* kWildStore = R"(
.version 7.0
.target sm_80
.address_size 64
.visible .entry wild_store() {
  .reg .u64 %address;
  mov.u64 %address, 8;
  st.global.u64 [%address], %address;
  ret;
})";

template <typename... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  void* driver = ::dlopen("libcuda.so.1", RTLD_NOW);
  if (reinterpret_cast<int (*)(Arguments...)>(::dlsym(driver, name))(arguments...) != 0) std::abort();
}

void* fault_on_signal(void* signals) {
  int number = 0;
  ::sigwait(static_cast<sigset_t*>(signals), &number);
  void* context = nullptr;
  void* module = nullptr;
  void* kernel = nullptr;
  void* const none = nullptr;
  call_driver("cuDevicePrimaryCtxRetain", &context, 0);
  call_driver("cuCtxSetCurrent", context);
  call_driver("cuModuleLoadData", &module, kWildStore);
  call_driver("cuModuleGetFunction", &kernel, module, "wild_store");
  call_driver("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, none, none, none);
  return nullptr;
}

// Each message that a program receives shortens the file of its name in $STOKER_SABOTEUR_FUSES. The last byte kills it.
// A folder of that name kills it at every message.
void burn_fuse() {
  const char* folder = std::getenv("STOKER_SABOTEUR_FUSES");
  if (folder == nullptr) return;
  std::array<char, PATH_MAX> path{};
  static_cast<void>(std::snprintf(path.data(), path.size(), "%s/%s", folder, program_invocation_short_name));
  const int fuse = ::open(path.data(), O_RDWR | O_CLOEXEC);
  if (fuse < 0 && errno == EISDIR) ::kill(::getpid(), SIGKILL);
  if (fuse < 0) return;
  ::flock(fuse, LOCK_EX);
  const off_t length = ::lseek(fuse, 0, SEEK_END);
  if (length > 0 && ::ftruncate(fuse, length - 1) == 0 && length == 1) ::kill(::getpid(), SIGKILL);
  ::close(fuse);
}

// While $STOKER_SABOTEUR_FUSES has the file "stoker-copier.stall", the CPU's copier keeps back its answers, and says so
// there.
void stall() {
  const char* folder = std::getenv("STOKER_SABOTEUR_FUSES");
  if (folder == nullptr || !is_cpu_copier) return;
  std::array<char, PATH_MAX> path{};
  static_cast<void>(std::snprintf(path.data(), path.size(), "%s/stoker-copier.stall", folder));
  while (::truncate(path.data(), 1) == 0) ::usleep(1000);
}

[[gnu::constructor]] void arm(int argc, char** argv) {
  is_cpu_copier = std::strcmp(program_invocation_short_name, "stoker-copier") == 0 && argc > 1 && argv[1][0] == '\0';
  if (std::strcmp(program_invocation_short_name, "stoker-worker") != 0) return;
  poison = std::getenv("STOKER_SABOTEUR_POISON");
  static sigset_t signals;
  ::sigemptyset(&signals);
  ::sigaddset(&signals, SIGUSR1);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  pthread_t thread{};
  ::pthread_create(&thread, nullptr, fault_on_signal, &signals);
}

}  // namespace

extern "C" [[gnu::visibility("default")]] ssize_t recvmsg(int socket, msghdr* message, int flags) {
  const ssize_t got = ::syscall(SYS_recvmsg, socket, message, flags);
  if (poison != nullptr && got > 0 &&
      ::memmem(message->msg_iov->iov_base, got, poison, std::strlen(poison)) != nullptr) {
    static_cast<void>(std::raise(static_cast<int>(std::strtol(std::getenv("STOKER_SABOTEUR_SIGNAL"), nullptr, 10))));
  }
  if (got > 0) burn_fuse();
  return got;
}

extern "C" [[gnu::visibility("default")]] ssize_t sendmsg(int socket, const msghdr* message, int flags) {
  stall();
  return ::syscall(SYS_sendmsg, socket, message, flags);
}
