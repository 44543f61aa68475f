#include "supervisor/process/services.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/format.h"
#include "supervisor/process/addresses.h"
#include "supervisor/process/procfs.h"

namespace stoker {
namespace {

bool is_stream(const UniqueFd& socket) {
  int type = 0;
  socklen_t bytes = sizeof type;
  return ::getsockopt(socket.get(), SOL_SOCKET, SO_TYPE, &type, &bytes) == 0 && type == SOCK_STREAM;
}

// In the kernel's lists a listener has a peer of zeros, and the state 0A.
bool has_listener(uint16_t port) {
  const auto lists = [port](const char* file, size_t digits) {
    const std::string entry = formatted(":{:04X} {}:0000 0A", port, std::string(digits, '0'));
    return read_if_present(file).find(entry) != std::string::npos;
  };
  return lists("/proc/net/tcp", 2 * sizeof(in_addr)) || lists("/proc/net/tcp6", 2 * sizeof(in6_addr));
}

bool is_outside_port(const fs::path& service, const std::vector<pid_t>& own) {
  const std::string host = service.parent_path().filename();
  const bool is_ipv6 = host.find(':') != std::string::npos;
  std::string address(is_ipv6 ? sizeof(in6_addr) : sizeof(in_addr), '\0');
  ::inet_pton(is_ipv6 ? AF_INET6 : AF_INET, host.c_str(), address.data());
  if (!is_address_of_this_host(address)) return true;
  const auto port = static_cast<uint16_t>(to_number(service.filename().native()).value_or(0));
  return has_listener(port) && std::ranges::count(tcp_sockets(own), port, &TcpSocket::port) == 0;
}

// A socket's file stays when it is closed. A datagram socket finds out which it is without disturbing a listener.
bool is_abandoned(const fs::path& service) {
  const UniqueFd file(::open(service.c_str(), O_PATH | O_CLOEXEC));
  sockaddr_un address{.sun_family = AF_UNIX};
  formatted("/proc/self/fd/{}", file.get()).copy(address.sun_path, sizeof address.sun_path - 1);
  const UniqueFd probe(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  return ::connect(probe.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 &&
         errno == ECONNREFUSED;
}

// By its last name, since the program may have spelled the folder in another way when it bound the socket.
bool is_outside_socket(const fs::path& service, const std::vector<pid_t>& own) {
  std::error_code gone;
  const auto is_it = [&service](const fs::path& name) { return name.filename() == service.filename(); };
  return fs::is_socket(service, gone) && !is_abandoned(service) &&
         std::ranges::none_of(own, [&](pid_t pid) { return std::ranges::any_of(bound_socket_names(pid), is_it); });
}

}  // namespace

std::string service_of(const seccomp_notif& call) {
  const held::Address address = held::read_address(call);
  const int family = address.get()->sa_family;
  if (family != AF_INET && family != AF_INET6 && family != AF_UNIX) return {};
  if (!is_stream(held::copy_descriptor(call, call.data.args[0]))) return {};
  if (family == AF_UNIX) return reinterpret_cast<const char*>(address.get()) + sizeof(sa_family_t);
  const auto* ipv4 = reinterpret_cast<const sockaddr_in*>(address.get());
  const auto* ipv6 = reinterpret_cast<const sockaddr_in6*>(address.get());
  std::array<char, INET6_ADDRSTRLEN> host{};
  ::inet_ntop(family, family == AF_INET ? static_cast<const void*>(&ipv4->sin_addr) : &ipv6->sin6_addr, host.data(),
              host.size());
  return formatted("{}/{}/{}", kTcpServices, host.data(), ntohs(ipv4->sin_port));
}

void keep_only_outside_services(std::vector<Access>& accesses) {
  const std::vector<pid_t> own = descendants(::getpid());
  for (Access& access : accesses) {
    if ((access.how & Access::kConnect) == 0) continue;
    const auto is_outside = access.path.starts_with(kTcpServices) ? is_outside_port : is_outside_socket;
    if (!is_outside(access.path, own)) access.how &= ~Access::kConnect;
  }
  std::erase_if(accesses, [](const Access& access) { return access.how == 0; });
}

}  // namespace stoker
