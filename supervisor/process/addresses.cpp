#include "supervisor/process/addresses.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>

#include "base/error.h"
#include "base/hash.h"
#include "supervisor/process/procfs.h"

namespace stoker {
namespace {

// By the kernel's list, since a connection to find out would disturb the owner.
bool is_bound(std::string name) {
  if (name.front() != '\0') name.resize(std::min(name.size(), name.find('\0')));
  std::ranges::replace(name, '\0', '@');
  return read_if_present("/proc/thread-self/net/unix").find(' ' + name + '\n') != std::string::npos;
}

void set_option(const UniqueFd& socket, int level, int option, int value) {
  if (::setsockopt(socket.get(), level, option, &value, sizeof value) != 0) fail_errno("cannot set up a socket");
}

// To every address of the host, in both families. Empty if the port is taken; if it was 0, it becomes the chosen one.
UniqueFd bind_everywhere(int type, uint16_t& port) {
  UniqueFd socket(::socket(AF_INET6, type | SOCK_CLOEXEC, 0));
  const bool dual_stack = static_cast<bool>(socket);
  if (dual_stack) {
    set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  } else {
    socket.reset(::socket(AF_INET, type | SOCK_CLOEXEC, 0));
  }
  if (type == SOCK_STREAM) set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);

  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  sockaddr_in6 any{.sin6_family = static_cast<sa_family_t>(dual_stack ? AF_INET6 : AF_INET), .sin6_port = htons(port)};
  socklen_t length = sizeof any;
  auto* address = reinterpret_cast<sockaddr*>(&any);
  if (::bind(socket.get(), address, length) != 0 || ::getsockname(socket.get(), address, &length) != 0) return {};
  port = ntohs(any.sin6_port);
  return socket;
}

}  // namespace

// An abstract socket is a lock that every supervisor on this network sees, and that goes with its holder.
bool AddressClaims::claim(const std::string& what) {
  UniqueFd lock(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!lock) fail_errno("cannot create a socket");
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length =
      ("stoker-claim-" + hash_text(what).hex()).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  if (::bind(lock.get(), reinterpret_cast<sockaddr*>(&address), sizeof address.sun_family + 1 + length) != 0)
    return false;
  held_.push_back(std::move(lock));
  return true;
}

// A socket that is bound with SO_REUSEADDR and never listens fails beside a listener, lets CRIU's bind through, and
// keeps the kernel from handing the port out. Gives the port, or 0.
uint16_t AddressClaims::hold_port(uint16_t port) {
  UniqueFd socket = bind_everywhere(SOCK_STREAM, port);
  if (!socket) return 0;
  held_.push_back(std::move(socket));
  return port;
}

bool AddressClaims::claim_port(uint16_t port) { return claim(formatted("port {}", port)) && hold_port(port) != 0; }

bool AddressClaims::claim_udp_port(uint16_t port) {
  return claim(formatted("UDP port {}", port)) && bind_everywhere(SOCK_DGRAM, port);
}

bool AddressClaims::claim_name(const std::string& name) { return claim("name " + name) && !is_bound(name); }

uint16_t AddressClaims::claim_any_port() {
  while (true) {
    const uint16_t port = hold_port(0);
    if (port == 0) fail_errno("cannot find a free port");
    if (claim(formatted("port {}", port))) return port;
  }
}

bool AddressClaims::claim_lock(const FileLock& lock) {
  const std::string what = formatted("lock {} {} {}", lock.whole_file, lock.start, lock.path);
  if (lock.exclusive && !claimed_locks_.contains(what) && !claim(what)) return false;
  claimed_locks_.insert(what);
  const UniqueFd file(::open(lock.path.c_str(), O_RDONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC));
  if (!file) return true;  // CRIU will say what is wrong
  if (lock.whole_file)
    return ::flock(file.get(), (lock.exclusive ? LOCK_EX : LOCK_SH) | LOCK_NB) == 0 || errno != EWOULDBLOCK;
  const auto type = static_cast<int16_t>(lock.exclusive ? F_WRLCK : F_RDLCK);
  struct flock range{.l_type = type, .l_whence = SEEK_SET, .l_start = lock.start, .l_len = lock.bytes};
  return ::fcntl(file.get(), F_OFD_GETLK, &range) != 0 || range.l_type == F_UNLCK;
}

// An IPv6 address of one link cannot be tried without its interface, and fails in another way.
bool is_address_of_this_host(std::string_view address) {
  sockaddr_in ipv4{.sin_family = AF_INET};
  sockaddr_in6 ipv6{.sin6_family = AF_INET6};
  const bool is_ipv4 = address.size() == sizeof ipv4.sin_addr;
  address.copy(reinterpret_cast<char*>(&ipv4.sin_addr), sizeof ipv4.sin_addr);
  address.copy(reinterpret_cast<char*>(&ipv6.sin6_addr), sizeof ipv6.sin6_addr);
  const UniqueFd probe(::socket(is_ipv4 ? AF_INET : AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const int result = is_ipv4 ? ::bind(probe.get(), reinterpret_cast<sockaddr*>(&ipv4), sizeof ipv4)
                             : ::bind(probe.get(), reinterpret_cast<sockaddr*>(&ipv6), sizeof ipv6);
  return result == 0 || errno != EADDRNOTAVAIL;
}

}  // namespace stoker
