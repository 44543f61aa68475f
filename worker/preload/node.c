// Has Node run reseed.cjs before the program's first line.

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ipc/preload_protocol.h"

extern __attribute__((weak)) int node_start(int count, char** arguments) __asm__("_ZN4node5StartEiPPc");

extern __attribute__((visibility("hidden"))) const char reseed_cjs[];
__asm__(".pushsection .rodata\nreseed_cjs: .incbin \"" RESEED_CJS "\"\n.byte 0\n.popsection");

static const char* const kScript = "/dev/shm/.stoker-reseed.cjs";

// Several processes may do this at once.
static void write_script(void) {
  char draft[] = "/dev/shm/.stoker-reseed-XXXXXX";
  const int fd = mkostemp(draft, O_CLOEXEC);
  if (fd < 0) return;
  if (dprintf(fd, "%s", reseed_cjs) < 0 || fchmod(fd, 0644) != 0 || rename(draft, kScript) != 0) unlink(draft);
  close(fd);
}

// The first of these asks for the same numbers every time, and the second would keep Node from reading the script.
static int forbids_script(const char* options) {
  return strstr(options, "-random-seed") != NULL || strstr(options, "-random_seed") != NULL ||
         strstr(options, "-permission") != NULL;
}

__attribute__((constructor)) static void prepare_node(int count, char** arguments) {
  if (node_start == NULL || access(kMovedFolder, F_OK) != 0) return;
  const char* others = getenv("NODE_OPTIONS");
  if (others != NULL && forbids_script(others)) return;
  for (int i = 1; i < count; ++i) {
    if (arguments[i][0] == '-' && forbids_script(arguments[i])) return;
  }
  if (access(kScript, R_OK) != 0) write_script();
  char* options = NULL;
  if (access(kScript, R_OK) != 0 ||
      asprintf(&options, "--require=%s%s%s", kScript, others == NULL ? "" : " ", others == NULL ? "" : others) < 0) {
    return;
  }
  setenv("NODE_OPTIONS", options, 1);
  free(options);
}
