#pragma once

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/socket.h>

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/fd.h"

// Seccomp filters that hold a program's system calls until its init has answered them.

namespace stoker::held {

inline constexpr sock_filter kAllow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
inline constexpr sock_filter kHold = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF);

inline constexpr size_t kUpperHalfOfFirstArgument = offsetof(seccomp_data, args[0]) + sizeof(uint32_t);

constexpr sock_filter load(size_t offset) { return BPF_STMT(BPF_LD | BPF_W | BPF_ABS, static_cast<uint32_t>(offset)); }
constexpr sock_filter skip_unless(uint16_t test, uint32_t value, uint8_t steps) {
  return BPF_JUMP(BPF_JMP | test | BPF_K, value, 0, steps);
}

// A filter's first steps, after which the call's number is loaded.
std::vector<sock_filter> begin_filter();

// The flags to install one with. Before Linux 5.19 the second is refused, and a signal can then interrupt a call that
// the init has begun to answer.
inline constexpr unsigned kFlags = SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_SPEC_ALLOW;
inline constexpr unsigned kUninterrupted = 1U << 5;

// Gives each call to `handle`, on a thread that lasts as long as any process has the filter. The call goes ahead unless
// `handle` returns true, and so promises to finish() it.
void serve(UniqueFd calls, std::function<bool(const UniqueFd& calls, const seccomp_notif& call)> handle);
void finish(const UniqueFd& calls, const seccomp_notif& call, int error);

// The caller's memory, as much of it as is mapped there.
std::string_view read_memory(const seccomp_notif& call, uint64_t address, std::span<char> into);
std::string read_path(const seccomp_notif& call, uint64_t address);

// What a connect() was given, followed by zeros.
struct Address {
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&bytes); }

  sockaddr_storage bytes{};
  socklen_t length = 0;
};
Address read_address(const seccomp_notif& call);

// Empty if the process has no such descriptor, or has ended.
UniqueFd copy_descriptor(pid_t process, uint64_t fd);
UniqueFd copy_descriptor(const seccomp_notif& call, uint64_t fd);

}  // namespace stoker::held
