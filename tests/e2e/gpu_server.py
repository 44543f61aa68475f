"""gpu_server.py PORT PRIVATE_MIB [REGION_MIB]: holds that much GPU memory, and counts its requests.

With regions, one holds a secret that is never written again, and the other the count. The secret is the text of the
file `weights` if there is one, and its region is then full. If the program can see no GPU, its regions are on the CPU.
"""

import ctypes
import json
import os
import sys
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

BIRTH = uuid.uuid4().hex  # the same in every copy of one snapshot
ON_GPU = os.environ.get("CUDA_VISIBLE_DEVICES") != ""
driver = ctypes.CDLL("libcuda.so.1") if ON_GPU else None


def cuda(call, *arguments):
    result = getattr(driver, call)(*arguments) if ON_GPU else 0
    assert result == 0, f"{call} gave {result}"


def copy(to, source, nbytes):
    if ON_GPU:
        cuda("cuMemcpy", to, source, ctypes.c_size_t(nbytes))
    else:
        ctypes.memmove(to, source, nbytes)


def tail(region, new=None):
    """Its last bytes."""
    text = ctypes.create_string_buffer((new or "").encode(), 33)
    there = ctypes.c_void_p(region.address + region.nbytes - len(text))
    copy(*((text, there) if new is None else (there, text)), len(text))
    return text.value.decode()


class Handler(BaseHTTPRequestHandler):
    calls = 0

    def do_GET(self):
        Handler.calls += self.path != "/health"
        if self.path == "/shrink":
            cuda("cuMemFree_v2", private)
            cuda("cuMemAlloc_v2", ctypes.byref(private), ctypes.c_size_t(1 << 20))
        gpu = ctypes.create_string_buffer(16)
        cuda("cuDeviceGetUuid_v2", gpu, 0)
        answer = {"birth": BIRTH, "calls": Handler.calls, "gpu": f"GPU-{uuid.UUID(bytes=gpu.raw)}"}
        if regions:
            with stoker.using_regions():
                count = tail(regions["count"])
                if self.path != "/health":  # another copy's probe must not write an old count back
                    count = tail(regions["count"], str(int(count) + 1))
                answer |= {"secret": tail(regions["secret"]), "count": int(count)}
        reply = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


context, private = ctypes.c_void_p(), ctypes.c_void_p()
cuda("cuInit", 0)
cuda("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
cuda("cuCtxPushCurrent_v2", context)
cuda("cuMemAlloc_v2", ctypes.byref(private), ctypes.c_size_t(int(sys.argv[2]) << 20))
regions = {}
if len(sys.argv) > 3:
    import stoker

    for name, nbytes, first in [("secret", int(sys.argv[3]) << 20, BIRTH), ("count", 3_000_001, "0")]:
        regions[name] = region = stoker.Region(
            name, nbytes, device="cuda:0" if ON_GPU else "cpu", writable=name == "count"
        )
        if region.must_fill:
            from_file = name == "secret" and Path("weights").exists()
            for offset in range(0, nbytes if from_file else 0, 1 << 20):
                copy(ctypes.c_void_p(region.address + offset), b"w" * (1 << 20), 1 << 20)
            tail(region, Path("weights").read_text() if from_file else first)
            region.commit()
    stoker.warm()
HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
