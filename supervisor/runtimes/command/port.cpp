#include "supervisor/runtimes/command/port.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <cstddef>

#include "base/error.h"
#include "base/hash.h"
#include "ipc/abstract_address.h"

namespace stoker {
namespace {

constexpr uint16_t kFirstPort = 20000;
constexpr uint16_t kPorts = 10000;
constexpr int kTries = 200;

bool is_free(uint16_t port) {
  const UniqueFd socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_ANY)}};
  return ::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
}

}  // namespace

UniqueFd bind_abstract(const std::string& name) {
  UniqueFd socket(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!socket) fail_errno("cannot create a socket");
  const AbstractAddress address(name);
  if (::bind(socket.get(), address.get(), address.size()) != 0) socket.reset();
  return socket;
}

Port::Port() {
  for (int i = 0; i < kTries; ++i) {
    number_ = static_cast<uint16_t>(kFirstPort + random_u64() % kPorts);
    claim_ = bind_abstract(formatted("stoker-port-{}", number_));
    if (claim_ && is_free(number_)) return;
  }
  fail("cannot find a free port between {} and {}", kFirstPort, kFirstPort + kPorts - 1);
}

std::string Port::substitute(std::string_view text) const {
  constexpr std::string_view kVariable = "${PORT}";
  std::string result;
  for (size_t at = text.find(kVariable); at != std::string_view::npos; at = text.find(kVariable)) {
    result.append(text.substr(0, at)).append(std::to_string(number_));
    text.remove_prefix(at + kVariable.size());
  }
  return result.append(text);
}

}  // namespace stoker
