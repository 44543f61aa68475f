// Keeps the watching of a program's files from showing.
//
// A watched program waits for the init at each call that names a path. A call that changes nothing need not wait: the
// first time it leaves a note for the init, and later it only repeats what the init has heard. And a signal whose
// handler lacks SA_RESTART ends the wait with EINTR. Programs expect that of open(), but not of the other calls here,
// so those are made again. They are plain system calls, because a signal handler or an allocator that is starting up
// may make them.

#undef _FORTIFY_SOURCE  // which defines some of these functions inline

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "ipc/preload_protocol.h"
#include "ipc/reported_calls.h"

#define RETRIED(...) TEMP_FAILURE_RETRY(syscall(__VA_ARGS__))

// The C library's own realpath().
char* __realpath_chk(const char* path, char* resolved, size_t bytes);

static struct ReportedCalls* reported;

__attribute__((constructor)) static void map_reported_calls(void) {
  const int fd = openat(kUnreportedFolder, kReportedCalls, O_RDWR | O_CLOEXEC);
  if (fd < 0) return;
  void* table = mmap(NULL, kReportedCallsBytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (table != MAP_FAILED) reported = table;
  close(fd);
}

// The C library's openat() lets a thread be cancelled.
static long call_at(long call, int folder, const char* path, long third, long fourth) {
  return call == SYS_openat ? openat(folder, path, third) : RETRIED(call, folder, path, third, fourth);
}

// Takes the ring's next place, and only then counts it, so that the init never finds a counted place still free.
static struct CallNote* begin_note(void) {
  uint64_t number = __atomic_load_n(&reported->notes_begun, __ATOMIC_SEQ_CST);
  struct CallNote* note = &reported->notes[number % kCallNotes];
  _Atomic uint32_t* state = (_Atomic uint32_t*)&note->state;
  uint32_t expected = kNoteIsFree;
  if (!atomic_compare_exchange_strong(state, &expected, kNoteIsBegun)) return NULL;
  if (atomic_compare_exchange_strong((_Atomic uint64_t*)&reported->notes_begun, &number, number + 1)) return note;
  *state = kNoteIsFree;
  return NULL;
}

// False if the call has to wait for the init instead. So it must to open a folder, which the init then lists.
static bool leave_note(long call, const char* path) {
  const size_t length = strlen(path);
  if (!__atomic_load_n(&reported->takes_notes, __ATOMIC_SEQ_CST) || length >= kNotedPathBytes) return false;
  const int earlier_error = errno;
  struct stat status = {0};
  const bool is_clear = call_at(SYS_newfstatat, kUnreportedFolder, path, (long)&status, 0) == 0 || errno == ENOENT;
  errno = earlier_error;
  struct CallNote* note = is_clear && !(call == SYS_openat && S_ISDIR(status.st_mode)) ? begin_note() : NULL;
  if (note == NULL) return false;
  note->call = call;
  note->mode = status.st_mode;
  note->inode = status.st_ino;
  note->bytes = status.st_size;
  note->modified_ns = status.st_mtim.tv_sec * 1000000000 + status.st_mtim.tv_nsec;
  memcpy(note->path, path, length + 1);
  __atomic_store_n(&note->state, kNoteIsReady, __ATOMIC_SEQ_CST);
  return true;
}

// For a call that changes nothing. The init hears of it the first time, and again if the path has appeared since. It
// hears of a relative path every time, because the working folder may have changed.
//
// The init looks at a path before the call is made. So a path that was missing is tested before it is used: otherwise a
// program that waits for a file could find it, while the init has it down as missing.
static long report_once(long call, const char* path, long third, long fourth) {
  if (reported == NULL || path == NULL) return call_at(call, AT_FDCWD, path, third, fourth);
  const bool is_absolute = path[0] == '/';
  const int folder = is_absolute ? kUnreportedFolder : AT_FDCWD;
  uint64_t hash = call << 32 | (call == SYS_newfstatat ? fourth : 0);
  for (const char* letter = path; *letter != '\0'; ++letter) {
    hash = (hash ^ (unsigned char)*letter) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 29;
  }
  _Atomic uint64_t* entry = (_Atomic uint64_t*)&reported->known[hash % kKnownCalls];
  const uint64_t present = hash & ~1ULL;
  const uint64_t missing = hash | 1;
  if (*entry == present) return call_at(call, folder, path, third, fourth);
  struct stat status;
  if (*entry == missing && call_at(SYS_newfstatat, folder, path, (long)&status, AT_SYMLINK_NOFOLLOW) != 0 &&
      errno == ENOENT) {
    return -1;
  }
  const long result = call_at(call, is_absolute && leave_note(call, path) ? folder : AT_FDCWD, path, third, fourth);
  if (result >= 0 || errno == EINVAL) *entry = present;  // readlink() says EINVAL of all but links
  if (result < 0 && errno == ENOENT) *entry = missing;
  return result;
}

static int stat_once(const char* path, void* into, int flags) {
  return report_once(SYS_newfstatat, path, (long)into, flags);
}

int stat(const char* path, struct stat* status) { return stat_once(path, status, 0); }
int stat64(const char* path, struct stat64* status) { return stat_once(path, status, 0); }
int lstat(const char* path, struct stat* status) { return stat_once(path, status, AT_SYMLINK_NOFOLLOW); }
int lstat64(const char* path, struct stat64* status) { return stat_once(path, status, AT_SYMLINK_NOFOLLOW); }

// Programs that were built for a C library before 2.33, as conda's Python is, call these instead.
int __xstat64(int version, const char* path, struct stat64* status) {
  (void)version;
  return stat64(path, status);
}
int __lxstat64(int version, const char* path, struct stat64* status) {
  (void)version;
  return lstat64(path, status);
}

int access(const char* path, int mode) { return report_once(SYS_faccessat, path, mode, 0); }
ssize_t readlink(const char* path, char* into, size_t bytes) {
  return report_once(SYS_readlinkat, path, (long)into, bytes);
}
int chdir(const char* path) { return RETRIED(SYS_chdir, path); }
int mkdir(const char* path, mode_t mode) { return RETRIED(SYS_mkdir, path, mode); }

DIR* opendir(const char* path) {
  const int fd = RETRIED(SYS_open, path, O_RDONLY | O_NONBLOCK | O_DIRECTORY | O_CLOEXEC);
  if (fd < 0) return NULL;
  DIR* folder = fdopendir(fd);
  if (folder == NULL) close(fd);
  return folder;
}

// Python's byte code is never an input, and an import reads a file of it for each module.
int open(const char* path, int flags, ...) {
  if ((flags & ~(O_CLOEXEC | O_NOCTTY)) == O_RDONLY) {
    const bool is_byte_code = path != NULL && path[0] == '/' && strstr(path, "/__pycache__/") != NULL;
    return is_byte_code ? openat(kUnreportedFolder, path, flags) : report_once(SYS_openat, path, flags, 0);
  }
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  return openat(AT_FDCWD, path, flags, mode);
}
int open64(const char* path, int flags, ...) __attribute__((alias("open")));

// A compiler resolves the path of each header, and the C library then asks whether each of its folders is a link. This
// asks the same through the function above, and leaves any path with links or dots to the C library.
char* realpath(const char* path, char* resolved) {
  const size_t length = path == NULL ? 0 : strnlen(path, PATH_MAX);
  if (length == 0 || length == PATH_MAX || path[0] != '/') return __realpath_chk(path, resolved, PATH_MAX);
  char prefix[length + 1];
  for (const char* end = path; *end != '\0';) {
    const char* name = end + 1;
    end = strchrnul(name, '/');
    *(char*)mempcpy(prefix, path, end - path) = '\0';
    char target;
    const bool is_plain = name + strspn(name, ".") < end && readlink(prefix, &target, 1) < 0;
    if (!is_plain || (errno != EINVAL && errno != ENOENT)) return __realpath_chk(path, resolved, PATH_MAX);
    if (errno != ENOENT) continue;
    if (resolved != NULL) strcpy(resolved, prefix);
    return NULL;
  }
  return resolved != NULL ? strcpy(resolved, prefix) : strdup(prefix);
}
