#include "supervisor/process/held_calls.h"

#include <linux/audit.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <thread>

#include "base/error.h"
#include "supervisor/process/procfs.h"

namespace stoker::held {

std::vector<sock_filter> begin_filter() {
  return {load(offsetof(seccomp_data, arch)), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AUDIT_ARCH_X86_64, 1, 0), kAllow,
          load(offsetof(seccomp_data, nr))};
}

void serve(UniqueFd calls, std::function<bool(const UniqueFd&, const seccomp_notif&)> handle) {
  // Since Linux 6.6 the program and the thread can take turns on one core, which is several times faster.
  constexpr auto kSetFlags = SECCOMP_IOW(4, uint64_t);
  ::ioctl(calls.get(), kSetFlags, 1UL);
  std::thread([calls = std::move(calls), handle = std::move(handle)] {
    while (true) {
      seccomp_notif call{};
      if (::ioctl(calls.get(), SECCOMP_IOCTL_NOTIF_RECV, &call) != 0) {
        pollfd state{calls.get(), POLLIN};
        if (::poll(&state, 1, -1) > 0 && (state.revents & POLLIN) == 0) return;
      } else if (!handle(calls, call)) {
        seccomp_notif_resp answer{.id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
        ::ioctl(calls.get(), SECCOMP_IOCTL_NOTIF_SEND, &answer);
      }
    }
  }).detach();
}

void finish(const UniqueFd& calls, const seccomp_notif& call, int error) {
  seccomp_notif_resp answer{.id = call.id, .error = -error};
  ::ioctl(calls.get(), SECCOMP_IOCTL_NOTIF_SEND, &answer);
}

std::string_view read_memory(const seccomp_notif& call, uint64_t address, std::span<char> into) {
  const iovec local{into.data(), into.size()};
  const iovec remote{reinterpret_cast<void*>(address), into.size()};  // NOLINT(performance-no-int-to-ptr)
  const ssize_t got = ::process_vm_readv(static_cast<pid_t>(call.pid), &local, 1, &remote, 1, 0);
  if (got < 0 && errno != EFAULT && errno != ESRCH) fail_errno("cannot read the memory of process {}", call.pid);
  return {into.data(), static_cast<size_t>(std::max<ssize_t>(got, 0))};
}

std::string read_path(const seccomp_notif& call, uint64_t address) {
  constexpr size_t kUsualBytes = 256;
  std::array<char, PATH_MAX> buffer;  // NOLINT(cppcoreguidelines-pro-type-member-init): only what is read is used
  std::string_view text = read_memory(call, address, std::span(buffer).first(kUsualBytes));
  if (text.find('\0') == std::string_view::npos) text = read_memory(call, address, buffer);
  return std::string(text.substr(0, text.find('\0')));
}

Address read_address(const seccomp_notif& call) {
  Address address;
  const size_t length = std::min<size_t>(std::abs(int64_t{static_cast<int>(call.data.args[2])}), sizeof(sockaddr_un));
  address.length = read_memory(call, call.data.args[1], {reinterpret_cast<char*>(&address.bytes), length}).size();
  return address;
}

UniqueFd copy_descriptor(pid_t process, uint64_t fd) {
  const UniqueFd pidfd(static_cast<int>(::syscall(SYS_pidfd_open, process, 0)));
  UniqueFd copy(pidfd ? static_cast<int>(::syscall(SYS_pidfd_getfd, pidfd.get(), fd, 0)) : -1);
  if (!copy && errno != EBADF && errno != ESRCH) fail_errno("cannot copy a descriptor of process {}", process);
  return copy;
}

UniqueFd copy_descriptor(const seccomp_notif& call, uint64_t fd) {
  const std::string thread = read_proc(static_cast<pid_t>(call.pid), "status");
  const std::optional<int64_t> process = to_number(value_after(thread, "Tgid:"));
  return process ? copy_descriptor(static_cast<pid_t>(*process), fd) : UniqueFd();
}

}  // namespace stoker::held
