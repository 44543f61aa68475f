// Lets a restored program use the addresses and temporary files that it remembers.
//
// If another copy holds the port or name of one of the program's internal listeners, the restore binds that listener to
// another. The program still believes that it has the old one, so its connections are redirected here. The init does
// the same, more slowly, for calls that bypass the C library.

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "ipc/moves.h"
#include "ipc/preload_protocol.h"

static long by_library(int fd) { return (long)kByLibrary << 32 | (unsigned)fd; }

int connect(int fd, __CONST_SOCKADDR_ARG target, socklen_t length) {
  if ((int)length > 0) TEMP_FAILURE_RETRY(syscall(SYS_connect, by_library(fd), target.__sockaddr__, -(int)length));
  struct sockaddr_un moved;
  const socklen_t moved_length =
      target.__sockaddr__ == NULL ? 0 : find_moved_address(target.__sockaddr__, length, &moved);
  const bool redirects = moved_length > 0 && follows_moves(fd);
  int cancellation = 0;
  pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, &cancellation);  // as the C library does around a call that waits
  const int result = redirects ? syscall(SYS_connect, by_library(fd), &moved, moved_length)
                               : syscall(SYS_connect, by_library(fd), target.__sockaddr__, length);
  pthread_setcanceltype(cancellation, NULL);
  return result;
}

static ssize_t (*next_sendmsg)(int, const struct msghdr*, int);

// Another library's constructor may send before this one has run.
__attribute__((constructor)) static void find_next_sendmsg(void) {
  if (next_sendmsg == NULL) next_sendmsg = dlsym(RTLD_NEXT, "sendmsg");
}

// NCCL's ranks ask each other for GPU memory by datagrams, and must not be given another copy's.
ssize_t sendmsg(int fd, const struct msghdr* message, int flags) {
  find_next_sendmsg();
  const struct sockaddr* to = message != NULL && message->msg_namelen > sizeof(sa_family_t) ? message->msg_name : NULL;
  if (to == NULL || to->sa_family != AF_UNIX) return next_sendmsg(fd, message, flags);
  struct sockaddr_un moved;
  struct msghdr redirected = *message;
  redirected.msg_name = &moved;
  redirected.msg_namelen = find_moved_address(to, message->msg_namelen, &moved);
  return next_sendmsg(fd, redirected.msg_namelen > 0 ? &redirected : message, flags);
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
  struct sockaddr_un moved;
  if (flags == 0 && folder == AT_FDCWD && path != NULL && find_moved_path(path, &moved) > 0) path = moved.sun_path;
  if (TEMP_FAILURE_RETRY(syscall(SYS_unlinkat, by_library(folder), path, flags)) == 0) return 0;
  const int error = errno;
  if (error == EBUSY && is_private_temporary(folder, path)) return 0;
  errno = error;
  return -1;
}

int unlink(const char* path) { return unlinkat(AT_FDCWD, path, 0); }
int rmdir(const char* path) { return unlinkat(AT_FDCWD, path, AT_REMOVEDIR); }

// The init can rename into and out of a copy's temporary folders.
int rename(const char* from, const char* to) {
  if (TEMP_FAILURE_RETRY(syscall(SYS_renameat, by_library(AT_FDCWD), from, AT_FDCWD, to)) == 0) return 0;
  return errno == EXDEV ? TEMP_FAILURE_RETRY(syscall(SYS_rename, from, to)) : -1;
}
