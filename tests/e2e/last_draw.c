// Preloaded into llama-server. Stoker's library sends a datagram for each token that is drawn, and the process is
// killed at the one that uses up the file $STOKER_TEST_FUSE: each draw takes a byte off it.

#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

__attribute__((visibility("default"))) ssize_t sendto(int fd, const void* bytes, size_t size, int flags,
                                                      __CONST_SOCKADDR_ARG to, socklen_t to_size) {
  __typeof__(sendto)* real = dlsym(RTLD_NEXT, "sendto");
  const ssize_t sent = real(fd, bytes, size, flags, to, to_size);
  const char* path = getenv("STOKER_TEST_FUSE");
  struct stat fuse;
  if (to_size == 0 || path == NULL || stat(path, &fuse) != 0 || fuse.st_size == 0) return sent;
  if (truncate(path, fuse.st_size - 1) == 0 && fuse.st_size == 1) raise(SIGKILL);
  return sent;
}
