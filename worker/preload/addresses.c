// Lets a restored program use the addresses and temporary files that it remembers.
//
// If another copy holds the port or name of one of the program's internal listeners, the restore binds that listener to
// another. The program still believes that it has the old one, so its connections are redirected here.

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "ipc/preload_protocol.h"

enum { kNameBytes = sizeof(((struct sockaddr_un*)NULL)->sun_path), kLinkBytes = 320 };

// Other preloaded libraries, such as proxychains, may want these calls too.
static int (*next_connect)(int, const struct sockaddr*, socklen_t);
static int (*next_listen)(int, int);

// Another library's constructor may connect before this one has run.
__attribute__((constructor)) static void find_next(void) {
  if (next_connect == NULL) next_connect = dlsym(RTLD_NEXT, "connect");
  if (next_listen == NULL) next_listen = dlsym(RTLD_NEXT, "listen");
}

static bool read_move(const char* link, char to[kNameBytes]) {
  const ssize_t length = readlink(link, to, kNameBytes - 1);
  if (length > 0) to[length] = '\0';
  return length > 0;
}

static bool find_moved_name(const char* name, size_t bytes, char to[kNameBytes]) {
  if (bytes == 0 || bytes > kNameBytes) return false;
  char link[kLinkBytes];
  char* end = stpcpy(stpcpy(link, kMovedFolder), "/name-");
  for (size_t i = 0; i < bytes; ++i) {
    *end++ = "0123456789abcdef"[(unsigned char)name[i] >> 4];
    *end++ = "0123456789abcdef"[name[i] & 15];
  }
  *end = '\0';
  return read_move(link, to);
}

// Only this host's addresses can be bound.
static bool is_this_host(struct sockaddr_in6 address, socklen_t length) {
  address.sin6_port = 0;
  const int probe = socket(address.sin6_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  const bool bound = bind(probe, (const struct sockaddr*)&address, length) == 0;
  close(probe);
  return bound;
}

static bool is_stream(int fd) {
  int type = 0;
  socklen_t bytes = sizeof type;
  return getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &bytes) == 0 && type == SOCK_STREAM;
}

// IPv4 and IPv6 addresses have their family and port in the same places.
static int connect_by_port(int fd, const struct sockaddr* address, socklen_t length) {
  struct sockaddr_in6 moved = {0};
  if (length > sizeof moved) length = sizeof moved;
  memcpy(&moved, address, length);
  char link[kLinkBytes];
  char port[kNameBytes];
  snprintf(link, sizeof link, "%s/port-%d", kMovedFolder, ntohs(moved.sin6_port));
  if (read_move(link, port) && is_stream(fd) && is_this_host(moved, length)) moved.sin6_port = htons(atoi(port));
  return next_connect(fd, (const struct sockaddr*)&moved, length);
}

static int connect_by_name(int fd, const struct sockaddr* address, socklen_t length) {
  const char* name = ((const struct sockaddr_un*)address)->sun_path;
  const size_t room = length - offsetof(struct sockaddr_un, sun_path);
  struct sockaddr_un moved = {.sun_family = AF_UNIX};
  if (!find_moved_name(name, name[0] == '\0' ? room : strnlen(name, room), moved.sun_path)) {
    return next_connect(fd, address, length);
  }
  length = offsetof(struct sockaddr_un, sun_path) + strlen(moved.sun_path);
  if (moved.sun_path[0] == '@') moved.sun_path[0] = '\0';
  return next_connect(fd, (const struct sockaddr*)&moved, length);
}

int connect(int fd, __CONST_SOCKADDR_ARG target, socklen_t length) {
  find_next();
  const struct sockaddr* address = target.__sockaddr__;
  const int family = length > sizeof(sa_family_t) ? address->sa_family : AF_UNSPEC;
  if (family == AF_INET || family == AF_INET6) return connect_by_port(fd, address, length);
  if (family == AF_UNIX) return connect_by_name(fd, address, length);
  return next_connect(fd, address, length);
}

int listen(int fd, int backlog) {
  find_next();
  struct stat status;
  if (fstat(fd, &status) == 0) {
    char marker[kLinkBytes];
    snprintf(marker, sizeof marker, "%s/%lu", kListenersFolder, status.st_ino);
    mkdir(marker, 0700);
  }
  return next_listen(fd, backlog);
}

// A copy's temporary files are mounted from its private /dev/shm, and a mount point cannot be removed.
static bool is_private_temporary(int folder, const char* path) {
  struct stat entry;
  struct stat own;
  return fstatat(folder, path, &entry, AT_SYMLINK_NOFOLLOW) == 0 && stat(kOwnFolder, &own) == 0 &&
         entry.st_dev == own.st_dev;
}

// The old name of a socket that has moved belongs to another copy, which must not lose it when this one tidies up.
int unlinkat(int folder, const char* path, int flags) {
  char moved[kNameBytes];
  if (flags == 0 && path[0] == '/' && find_moved_name(path, strlen(path), moved)) path = moved;
  if (TEMP_FAILURE_RETRY(syscall(SYS_unlinkat, folder, path, flags)) == 0) return 0;
  const int error = errno;
  if (error == EBUSY && is_private_temporary(folder, path)) return 0;
  errno = error;
  return -1;
}

int unlink(const char* path) { return unlinkat(AT_FDCWD, path, 0); }
int rmdir(const char* path) { return unlinkat(AT_FDCWD, path, AT_REMOVEDIR); }
