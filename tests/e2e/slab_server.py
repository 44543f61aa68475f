"""slab_server.py PORT MIB [HOW]: a program that knows nothing of Stoker, and has that much GPU memory.

A third of it holds "weights" that are never written again, and the rest is a cache of zeros. HOW is one of:

    child    a child process holds the memory, and is replaced when it exits in good order
    busy     a thread keeps reading the weights
    polling  a thread keeps asking about a stream
    virtual  the program maps its memory itself, as JAX does
"""

import ctypes
import json
import os
import sys
import threading
import time
import urllib.parse
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer

BIRTH = uuid.uuid4().hex  # the same in every copy of one snapshot
PLACES = {"weights": 5 << 20, "cache": 3 << 20}  # where each has its note
driver = ctypes.CDLL("libcuda.so.1")
memory = {}
handles = {}  # of virtual memory, by its address


def cuda(call, *arguments):
    result = getattr(driver, call)(*arguments)
    assert result == 0, f"{call} gave {result}"


def found_as_a_runtime_does(name):
    function = ctypes.c_void_p()
    cuda("cuGetProcAddress_v2", name, ctypes.byref(function), 12000, ctypes.c_uint64(0), None)
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)(function.value)


def allocate_virtual(address, size):
    handle, none = ctypes.c_uint64(), ctypes.c_uint64(0)
    cuda("cuMemCreate", ctypes.byref(handle), size, (ctypes.c_int * 8)(1, 1, 1, 0), none)
    cuda("cuMemAddressReserve", address, size, none, none, none)
    cuda("cuMemMap", address._obj, size, none, handle, none)
    handles[address._obj.value] = handle, size
    return driver.cuMemSetAccess(address._obj, size, (ctypes.c_int * 3)(1, 0, 3), ctypes.c_size_t(1))


def free(address):
    if address not in handles:
        return cuda("cuMemFree_v2", ctypes.c_void_p(address))
    handle, size = handles.pop(address)
    cuda("cuMemUnmap", ctypes.c_void_p(address), size)
    return cuda("cuMemRelease", handle)


def export(address):
    descriptor = ctypes.c_int()
    cuda("cuMemExportToShareableHandle", ctypes.byref(descriptor), handles[address][0], 1, ctypes.c_uint64(0))
    os.close(descriptor.value)


def allocate(name, mib, function):
    address = ctypes.c_void_p()
    function = allocate_virtual if "virtual" in sys.argv else function
    assert function(ctypes.byref(address), ctypes.c_size_t(mib << 20)) == 0, "out of memory"
    memory[name] = address.value


def note(name, new=None):
    text = ctypes.create_string_buffer((new or "").encode(), 64)
    there = ctypes.c_void_p(memory[name] + PLACES[name])
    cuda("cuMemcpy", *((text, there) if new is None else (there, text)), ctypes.c_size_t(len(text)))
    return text.value.decode()


def load():
    context = ctypes.c_void_p()
    cuda("cuInit", 0)
    cuda("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    cuda("cuCtxPushCurrent_v2", context)
    mib = int(sys.argv[2])
    allocate("weights", mib // 3, driver.cuMemAlloc_v2)
    allocate("cache", mib - mib // 3, found_as_a_runtime_does(b"cuMemAlloc"))
    note("weights", BIRTH)
    note("cache", "")
    if "busy" in sys.argv:
        threading.Thread(target=keep_reading, args=[context], daemon=True).start()
    if "polling" in sys.argv:
        threading.Thread(target=keep_polling, args=[context], daemon=True).start()


def keep_reading(context):
    cuda("cuCtxPushCurrent_v2", context)
    while note("weights") == BIRTH:
        time.sleep(0.001)
    os.abort()


def keep_polling(context):
    cuda("cuCtxPushCurrent_v2", context)
    while True:
        time.sleep(0.001)
        driver.cuStreamQuery(None)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        verb, _, rest = self.path[1:].partition("/")
        if verb == "write":
            note(*rest.split("/"))
        for mib in range(int(rest) if verb == "fill" else 0):
            cuda(
                "cuMemcpy",
                ctypes.c_void_p(memory["cache"] + (4 + mib << 20)),
                b"f" * (1 << 20),
                ctypes.c_size_t(1 << 20),
            )
        if verb == "free":
            free(memory.pop(rest))
        if verb == "export":
            export(memory[rest])
        if verb == "allocate":
            allocate("cache", int(rest), driver.cuMemAlloc_v2)
        answer = {name: note(name) for name in memory} | {"birth": BIRTH, "pid": os.getpid()}
        if verb == "share":
            answer["result"] = driver.cuIpcGetMemHandle(
                ctypes.create_string_buffer(64), ctypes.c_void_p(memory["cache"])
            )
        reply = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)
        if verb == "exit":
            (sys.exit if rest == "politely" else os._exit)(0)
        if verb == "say":
            print(urllib.parse.unquote(rest))

    do_POST = do_GET

    def log_message(self, *_):
        pass


server = HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
while "child" in sys.argv and os.fork():
    if os.wait()[1] != 0:
        os.read(os.pipe()[0], 1)  # as an engine's front end does, it outlives its child's death
load()
server.serve_forever()
