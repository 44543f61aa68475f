#include "ipc/moves.h"

#include <netinet/in.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ipc/preload_protocol.h"

enum {
  kNameOffset = offsetof(struct sockaddr_un, sun_path),
  kNameBytes = sizeof(struct sockaddr_un) - kNameOffset,
  kLinkBytes = 320,
};

static socklen_t find_moved_name(const char* name, size_t bytes, struct sockaddr_un* moved) {
  if (bytes == 0 || bytes > kNameBytes) return 0;
  char link[kLinkBytes];
  char* end = stpcpy(stpcpy(link, kMovedFolder), "/name-");
  for (size_t i = 0; i < bytes; ++i) {
    *end++ = "0123456789abcdef"[(unsigned char)name[i] >> 4];
    *end++ = "0123456789abcdef"[name[i] & 15];
  }
  *end = '\0';
  *moved = (struct sockaddr_un){.sun_family = AF_UNIX};
  const ssize_t length = readlink(link, moved->sun_path, kNameBytes - 1);
  if (moved->sun_path[0] == '@') moved->sun_path[0] = '\0';
  return length > 0 ? kNameOffset + length : 0;
}

// Only this host's addresses can be bound.
static bool is_this_host(struct sockaddr_in6 address, socklen_t length) {
  address.sin6_port = 0;
  const int probe = socket(address.sin6_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  const bool bound = bind(probe, (const struct sockaddr*)&address, length) == 0;
  close(probe);
  return bound;
}

// IPv4 and IPv6 addresses have their family and port in the same places.
static socklen_t find_moved_port(const struct sockaddr* address, socklen_t length, struct sockaddr_un* moved) {
  struct sockaddr_in6 inet = {0};
  if (length > sizeof inet) length = sizeof inet;
  memcpy(&inet, address, length);
  char link[kLinkBytes];
  char port[8] = "";
  snprintf(link, sizeof link, "%s/port-%d", kMovedFolder, ntohs(inet.sin6_port));
  if (readlink(link, port, sizeof port - 1) <= 0 || !is_this_host(inet, length)) return 0;
  inet.sin6_port = htons(atoi(port));
  memcpy(moved, &inet, length);
  return length;
}

socklen_t find_moved_address(const struct sockaddr* address, socklen_t length, struct sockaddr_un* moved) {
  const int family = length > kNameOffset ? address->sa_family : AF_UNSPEC;
  if (family == AF_INET || family == AF_INET6) return find_moved_port(address, length, moved);
  if (family != AF_UNIX) return 0;
  const char* name = (const char*)address + kNameOffset;
  return find_moved_name(name, name[0] == '\0' ? length - kNameOffset : strnlen(name, length - kNameOffset), moved);
}

socklen_t find_moved_path(const char* path, struct sockaddr_un* moved) {
  return find_moved_name(path, strlen(path), moved);
}

int follows_moves(int socket) {
  int protocol = 0;
  socklen_t bytes = sizeof protocol;
  return getsockopt(socket, SOL_SOCKET, SO_PROTOCOL, &protocol, &bytes) == 0 &&
         (protocol == IPPROTO_TCP || protocol == IPPROTO_MPTCP || protocol == 0);  // 0 for a Unix socket
}
