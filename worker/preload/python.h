#pragma once

// The little of Python's C API that the library uses. Each is null in a program without Python. It has had them all
// since 3.8.

#define IF_PRESENT __attribute__((weak))

typedef struct PyObject PyObject;

IF_PRESENT int PySys_AddAuditHook(int (*hook)(const char* event, PyObject* arguments, void* data), void* data);
IF_PRESENT int Py_IsInitialized(void);
IF_PRESENT int PyGILState_Ensure(void);
IF_PRESENT void PyGILState_Release(int state);
IF_PRESENT PyObject* PyDict_New(void);
IF_PRESENT PyObject* PyDict_GetItemString(PyObject* dictionary, const char* key);
IF_PRESENT PyObject* PyEval_GetGlobals(void);
IF_PRESENT const char* PyUnicode_AsUTF8(PyObject* text);
IF_PRESENT PyObject* PyRun_StringFlags(const char* code, int start, PyObject* globals, PyObject* locals, void* flags);
IF_PRESENT void PyErr_Clear(void);
IF_PRESENT void PyErr_Print(void);
