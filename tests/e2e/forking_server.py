"""forking_server.py PORT [DEVICE]: forks children after CUDA began, and asks each of them for every request.

A fake driver leaves no traces for them to inherit, so with DEVICE, a file that stands for the GPU, it makes its own.
"""

import ctypes
import json
import mmap
import os
import select
import signal
import socket
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

libc = ctypes.CDLL(None)


def wait_in_a_call(questions):
    """Python would hide an interruption that the kernel failed to undo."""
    assert libc.read(questions, ctypes.create_string_buffer(1), 1) == 1


def spin_under_signals(questions):
    ticks = []
    signal.signal(signal.SIGALRM, lambda *_: ticks.append(1))
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    while not select.select([questions], [], [], 0)[0]:
        ticks.clear()
    os.read(questions, 1)
    while not ticks:
        pass


def fork_child(wait):
    (questions, ask), (hear, answers) = os.pipe(), os.pipe()
    if os.fork() == 0:
        while True:
            wait(questions)
            os.write(answers, b"!")
    os.close(answers)
    return lambda: os.write(ask, b"?") and os.read(hear, 1).decode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        answer = {"children": [ask() for ask in children], "threads": os.environ.get("TORCHINDUCTOR_COMPILE_THREADS")}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
traces = []
if len(sys.argv) > 2:
    bound = socket.socket(socket.AF_UNIX)
    bound.bind(f"\0cuda-uvmfd-{os.urandom(8).hex()}")
    with open(sys.argv[2], "r+b") as device:
        traces.append(mmap.mmap(device.fileno(), 0))
children = [fork_child(wait_in_a_call), fork_child(spin_under_signals)]
traces.clear()
HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
