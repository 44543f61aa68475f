"""framework_server.py PORT torch|jax|cupy [busy|shared]: answers with a product of weights on the GPU and a cache.

/write adds to the cache. With `busy`, a thread keeps using the weights. With `shared`, a child is given them too.
"""

import json
import sys
import threading
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer

BIRTH = uuid.uuid4().hex  # the same in every copy of one snapshot
SIDE = 8192


def arrays():
    if sys.argv[2] == "torch":
        import torch

        torch.set_default_device("cuda")
        return torch
    if sys.argv[2] == "jax":
        import jax.numpy

        return jax.numpy
    import cupy

    return cupy


def keep_busy():
    while True:
        assert float(weights[1].sum()) > 0


def add_up(given, answers):
    answers.put(float(given[1].sum()))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        global cache
        if self.path == "/write":
            cache += 1
        answer = {"birth": BIRTH, "product": float((weights @ (cache[0] + 1)).max()), "busy": busy.is_alive()}
        reply = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    numbers = arrays()
    weights = numbers.ones((SIDE, SIDE), dtype=numbers.float32) * 3
    cache = numbers.zeros((SIDE, SIDE), dtype=numbers.float32)
    busy = threading.Thread(target=keep_busy, daemon=True)
    if "busy" in sys.argv:
        busy.start()
    if "shared" in sys.argv:
        processes = numbers.multiprocessing.get_context("spawn")
        answers = processes.SimpleQueue()
        child = processes.Process(target=add_up, args=(weights, answers))
        child.start()
        assert answers.get() == 3 * SIDE
        child.join()
    HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
