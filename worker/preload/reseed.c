// Gives each restored copy of a program random numbers of its own.
//
// A process that has Python or OpenSSL gets a thread, which sleeps through the warm-up and the snapshot. After a
// restore the supervisor signals the thread, and lets requests in once it has reseeded the generators and ended.

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sysexits.h>
#include <unistd.h>

#include "ipc/preload_protocol.h"
#include "python.h"

IF_PRESENT void RAND_add(const void* bytes, int count, double entropy_bytes);

extern __attribute__((visibility("hidden"))) const char reseed_py[];
__asm__(".pushsection .rodata\nreseed_py: .incbin \"" RESEED_PY "\"\n.byte 0\n.popsection");

static PyObject* python_globals;  // of reseed.py, once it has run
static atomic_bool reseeded;

// A copy that cannot be reseeded must not serve, so a failure ends the process.
static void run_python(const char* code) {
  enum { kPyFileInput = 257 };
  if (PyRun_StringFlags(code, kPyFileInput, python_globals, python_globals, NULL) != NULL) return;
  PyErr_Print();
  _exit(EX_SOFTWARE);
}

// An audit hook is the one way to run code ahead of any Python program, whatever flags it was started with.
static int on_python_event(const char* event, PyObject* arguments, void* data) {
  (void)arguments;
  (void)data;
  if (python_globals != NULL || !Py_IsInitialized()) return 0;
  if (strcmp(event, "import") != 0 && strstr(event, "cpython.run_") != event) return 0;
  python_globals = PyDict_New();
  run_python(reseed_py);
  return 0;
}

static void reseed_openssl(void (*add)(const void*, int, double)) {
  unsigned char seed[48];
  if (add == NULL) return;
  if (getentropy(seed, sizeof seed) != 0) _exit(EX_SOFTWARE);
  add(seed, sizeof seed, sizeof seed);
}

// Python's packages bring copies of OpenSSL of their own, under names such as libcrypto-1a2b.so.3.
struct Libraries {
  char* names[32];
  size_t count;
};

static int note_openssl(struct dl_phdr_info* library, size_t bytes, void* found) {
  (void)bytes;
  struct Libraries* libraries = found;
  if (strstr(library->dlpi_name, "/libcrypto") != NULL)
    libraries->names[libraries->count++] = strdup(library->dlpi_name);
  return libraries->count == sizeof libraries->names / sizeof libraries->names[0];
}

static void reseed_every_openssl(void) {
  reseed_openssl(RAND_add);
  struct Libraries libraries = {0};
  dl_iterate_phdr(note_openssl, &libraries);
  for (size_t i = 0; i < libraries.count; ++i) {
    void* library = dlopen(libraries.names[i], RTLD_LAZY | RTLD_NOLOAD);
    if (library != NULL) reseed_openssl(dlsym(library, "RAND_add"));
    free(libraries.names[i]);
  }
}

static void* reseed_when_restored(void* unused) {
  sigset_t wanted;
  sigemptyset(&wanted);
  sigaddset(&wanted, kReseedSignal);
  while (sigwaitinfo(&wanted, NULL) != kReseedSignal) continue;
  reseed_every_openssl();
  if (python_globals != NULL && Py_IsInitialized()) {
    const int state = PyGILState_Ensure();
    run_python("reseed()");
    reseeded = true;
    PyGILState_Release(state);
  }
  reseeded = true;
  return unused;
}

// The thread blocks every signal, so that it takes none of the program's. A forked child needs one of its own.
static void start_thread(void) {
  if (reseeded) return;
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  if (pthread_create(&thread, NULL, reseed_when_restored, NULL) == 0) {
    pthread_setname_np(thread, kReseedThread);
    pthread_detach(thread);
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

__attribute__((constructor)) static void prepare_to_reseed(void) {
  if (PySys_AddAuditHook == NULL && RAND_add == NULL) return;
  if (access(kMovedFolder, F_OK) != 0) return;  // the program is only watched, and will have no copies
  if (PySys_AddAuditHook != NULL) PySys_AddAuditHook(on_python_event, NULL);
  start_thread();
  pthread_atfork(NULL, NULL, start_thread);
}
