// Keeps the watching of a program's files from showing.
//
// A watched program waits for the init at each call that names a path, and a signal whose handler lacks SA_RESTART ends
// that wait with EINTR. Programs expect that of open(), but not of these calls, so these are made again. They are plain
// system calls, because a signal handler or an allocator that is starting up may make them.

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define RETRIED(...) TEMP_FAILURE_RETRY(syscall(__VA_ARGS__))

int stat(const char* path, struct stat* status) { return RETRIED(SYS_stat, path, status); }
int stat64(const char* path, struct stat64* status) { return RETRIED(SYS_stat, path, status); }
int lstat(const char* path, struct stat* status) { return RETRIED(SYS_lstat, path, status); }
int lstat64(const char* path, struct stat64* status) { return RETRIED(SYS_lstat, path, status); }

// Programs that were built for a C library before 2.33, as conda's Python is, call these instead.
int __xstat64(int version, const char* path, struct stat64* status) {
  (void)version;
  return stat64(path, status);
}
int __lxstat64(int version, const char* path, struct stat64* status) {
  (void)version;
  return lstat64(path, status);
}

int access(const char* path, int mode) { return RETRIED(SYS_access, path, mode); }
int chdir(const char* path) { return RETRIED(SYS_chdir, path); }
int mkdir(const char* path, mode_t mode) { return RETRIED(SYS_mkdir, path, mode); }
int rename(const char* from, const char* to) { return RETRIED(SYS_rename, from, to); }
ssize_t readlink(const char* path, char* into, size_t bytes) { return RETRIED(SYS_readlink, path, into, bytes); }

DIR* opendir(const char* path) {
  const int fd = RETRIED(SYS_open, path, O_RDONLY | O_NONBLOCK | O_DIRECTORY | O_CLOEXEC);
  if (fd < 0) return NULL;
  DIR* folder = fdopendir(fd);
  if (folder == NULL) close(fd);
  return folder;
}
