#include "supervisor/process/namespaces.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <future>

#include "base/error.h"
#include "ipc/preload_protocol.h"
#include "supervisor/process/launch.h"
#include "supervisor/process/procfs.h"

namespace stoker {
namespace {

void mount_new(const char* type, const char* place) {
  if (::mount(type, place, type, MS_NOSUID | MS_NODEV, nullptr) != 0) fail_errno("cannot mount a private {}", place);
}

// Shared memory objects are plain files. A folder there is somebody's data, perhaps a model, and stays in sight.
void show_folders(const UniqueFd& host_shm) {
  for (const fs::directory_entry& entry : fs::directory_iterator(path_of(host_shm))) {
    const UniqueFd folder(::open(entry.path().c_str(), O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
    const fs::path place = "/dev/shm" / entry.path().filename();
    if (!folder || place == kOwnFolder) continue;
    fs::create_directory(place);
    if (::mount(path_of(folder).c_str(), place.c_str(), nullptr, MS_BIND | MS_REC, nullptr) != 0) fs::remove(place);
  }
}

}  // namespace

void enter_namespaces(bool private_network) {
  if (::unshare(CLONE_NEWPID | CLONE_NEWNS | (private_network ? CLONE_NEWNET : 0)) != 0) {
    fail_errno("cannot create namespaces");
  }
  // The host's later mounts still arrive, and none of ours leave.
  if (::mount(nullptr, "/", nullptr, MS_REC | MS_SLAVE, nullptr) != 0) fail_errno("cannot make private mounts");
}

std::string why_no_namespaces() {
  static std::atomic<bool> have_worked = false;
  if (have_worked) return {};
  try {
    std::async(std::launch::async, [] {
      enter_namespaces(true);
      raise_loopback();  // which needs a capability of its own
    }).get();
  } catch (const Error& error) {
    return formatted("{}; run as root, and start a container with --privileged", error.what());
  }
  have_worked = true;
  return {};
}

UniqueFd mount_private_folders() {
  mount_new("proc", "/proc");
  const UniqueFd host_shm = open_file("/dev/shm", O_RDONLY | O_DIRECTORY);
  mount_new("tmpfs", "/dev/shm");
  show_folders(host_shm);
  return open_file("/dev/shm", O_RDONLY | O_DIRECTORY);
}

fs::path install_preloaded_library(const fs::path& library, bool copyable) {
  fs::create_directories(copyable ? kMovedFolder : kOwnFolder);
  fs::path copy = kOwnFolder / library.filename();
  fs::copy_file(library, copy);
  const UniqueFd reported = open_file(kReportedCalls, O_WRONLY | O_CREAT);
  if (::chmod(kOwnFolder, 0755) != 0 || ::chmod(copy.c_str(), 0644) != 0 || ::fchmod(reported.get(), 0666) != 0 ||
      ::ftruncate(reported.get(), kReportedCallsBytes) != 0 || (copyable && ::chmod(kMovedFolder, 0755) != 0)) {
    fail_errno("cannot prepare {}", kOwnFolder);
  }
  return copy;
}

void mount_over(const fs::path& source, const fs::path& target) {
  const UniqueFd place = open_file(target, O_PATH | O_NOFOLLOW);
  struct stat status{};
  if (::fstat(place.get(), &status) != 0 || S_ISLNK(status.st_mode)) fail("{} has become a link", target.string());
  if (::mount(source.c_str(), path_of(place).c_str(), nullptr, MS_BIND, nullptr) != 0) {
    fail_errno("cannot give it its own {}", target.string());
  }
}

void offer_file(const fs::path& source, const fs::path& target) {
  const UniqueFd place(::open(target.c_str(), O_RDONLY | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600));
  if (place) ::mount(source.c_str(), path_of(place).c_str(), nullptr, MS_BIND, nullptr);
}

void raise_loopback() {
  const UniqueFd socket(::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  ifreq request{};
  std::string_view("lo").copy(request.ifr_name, IFNAMSIZ);
  request.ifr_flags = IFF_UP;
  if (::ioctl(socket.get(), SIOCSIFFLAGS, &request) != 0) fail_errno("cannot raise the loopback interface");
}

// Where the kernel has no filters, a program that opens a ring just cannot be snapshotted.
void hide_io_uring() {
  std::array<sock_filter, 4> steps{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog filter{steps.size(), steps.data()};
  ::syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_SPEC_ALLOW, &filter);
}

void skip_low_pids() {
  constexpr const char* kLastPid = "/proc/sys/kernel/ns_last_pid";
  write_all(open_file(kLastPid, O_WRONLY).get(), "999", kLastPid);
}

}  // namespace stoker
