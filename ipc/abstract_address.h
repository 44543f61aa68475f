#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <cstddef>
#include <string_view>

namespace stoker {

// The address of a Unix socket in the abstract namespace, for bind() and connect().
class AbstractAddress {
 public:
  explicit AbstractAddress(std::string_view name)
      : name_bytes_(name.copy(address_.sun_path + 1, sizeof address_.sun_path - 1)) {}

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }
  socklen_t size() const { return static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name_bytes_); }

 private:
  sockaddr_un address_{.sun_family = AF_UNIX};
  size_t name_bytes_;
};

}  // namespace stoker
