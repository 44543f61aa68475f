// Tells the init when Python lists a folder only to find modules there. Other files may then come and go in that folder
// without making a snapshot stale.

#include <fcntl.h>
#include <stddef.h>
#include <string.h>
#include <unistd.h>

#include "ipc/preload_protocol.h"
#include "python.h"

static const char* const kFindersOfModules[] = {"_frozen_importlib_external", "importlib._bootstrap_external",
                                                "importlib.metadata", "importlib_metadata", "pkg_resources"};

static int announce_import_listing(const char* event, PyObject* arguments, void* data) {
  (void)arguments;
  (void)data;
  if (strcmp(event, "os.listdir") != 0) return 0;
  PyObject* globals = PyEval_GetGlobals();
  PyObject* name = globals == NULL ? NULL : PyDict_GetItemString(globals, "__name__");
  const char* caller = name == NULL ? "" : PyUnicode_AsUTF8(name);
  if (caller == NULL) PyErr_Clear();
  for (size_t i = 0; caller != NULL && i < sizeof kFindersOfModules / sizeof kFindersOfModules[0]; ++i) {
    if (strcmp(caller, kFindersOfModules[i]) == 0) faccessat(AT_FDCWD, kImportAnnouncement, F_OK, 0);
  }
  return 0;
}

__attribute__((constructor)) static void watch_imports(void) {
  if (PySys_AddAuditHook != NULL) PySys_AddAuditHook(announce_import_listing, NULL);
}
