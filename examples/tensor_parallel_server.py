"""A small tensor-parallel server on PyTorch. It knows nothing of Stoker.

Each rank holds a slice of every layer, and an all-reduce adds up their results. On GPUs that is NCCL's, inside a CUDA
graph. Without GPUs it is gloo's. The weights are seeded, so the answers mean nothing but are always the same.

python3 tensor_parallel_server.py --ranks 2 --port 8001
curl localhost:8001/embed -d '{"text": "The capital of France is"}'
curl localhost:8001/timing
"""

import argparse
import json
import multiprocessing
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist

WIDTH, INNER_WIDTH, LAYERS = 256, 4096, 4
MAX_BYTES = 64  # of a text
ANSWER_WIDTH = 8
TIMED_ALL_REDUCES = 100


class Shard:
    """One rank's part of the model. All the ranks must make the same calls in the same order."""

    def __init__(self, rank: int, ranks: int, store_port: int) -> None:
        gpus = torch.cuda.device_count()
        self._device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
        torch.set_num_threads(1)
        if gpus:
            torch.cuda.set_device(self._device)
        store = dist.TCPStore("127.0.0.1", store_port)  # type: ignore[attr-defined]
        dist.init_process_group("nccl" if gpus else "gloo", store=store, rank=rank, world_size=ranks)

        seed = torch.Generator().manual_seed(0)
        self._table = torch.randn(256, WIDTH, generator=seed).to(self._device)
        self._layers = []
        for _ in range(LAYERS):
            up = torch.randn(WIDTH, INNER_WIDTH, generator=seed) / WIDTH**0.5
            down = torch.randn(INNER_WIDTH, WIDTH, generator=seed) / INNER_WIDTH**0.5
            slices = up.tensor_split(ranks, dim=1)[rank], down.tensor_split(ranks, dim=0)[rank]
            self._layers.append([each.contiguous().to(self._device) for each in slices])

        self._tokens = torch.zeros(MAX_BYTES, dtype=torch.long, device=self._device)
        self._output = self._forward()  # NCCL connects the ranks now, which it cannot do during a capture
        self._graph = torch.cuda.CUDAGraph() if gpus else None
        if self._graph:
            with torch.cuda.graph(self._graph):
                self._output = self._forward()

    def _forward(self) -> torch.Tensor:
        hidden = self._table[self._tokens]
        for up, down in self._layers:
            part = torch.relu(hidden @ up) @ down
            dist.all_reduce(part)
            hidden = hidden + part
        return hidden.mean(dim=0)[:ANSWER_WIDTH]

    def embed(self, text: bytes) -> dict[str, Any]:
        self._tokens.copy_(torch.tensor(list(text.ljust(MAX_BYTES, b"\0"))))
        if self._graph:
            self._graph.replay()
        else:
            self._output = self._forward()
        return {"embedding": self._output.tolist()}

    def timing(self) -> dict[str, Any]:
        values = torch.zeros(MAX_BYTES, WIDTH, device=self._device)
        began = time.perf_counter()
        for _ in range(TIMED_ALL_REDUCES):
            dist.all_reduce(values)
        values.cpu()  # which waits for the GPU
        return {"all_reduce_ms": (time.perf_counter() - began) * 1000 / TIMED_ALL_REDUCES}


def run_rank(rank: int, ranks: int, link: Connection) -> None:
    """Waits for work on a pipe. Waiting in a collective would keep the GPU busy, and so hold up a checkpoint."""
    shard = Shard(rank, ranks, store_port=link.recv())
    link.send(None)
    while True:
        method, arguments = link.recv()
        link.send(getattr(shard, method)(*arguments))


class Ranks:
    """Starts the ranks, and ends this process as soon as one of them ends."""

    def __init__(self, count: int) -> None:
        self._lock = threading.Lock()
        context = multiprocessing.get_context("fork")  # this process never uses a GPU
        self._links, self._processes = [], []
        for rank in range(count):
            near, far = context.Pipe()
            self._links.append(near)
            self._processes.append(context.Process(target=run_rank, args=(rank, count, far)))
            self._processes[-1].start()
        threading.Thread(target=self._watch, daemon=True).start()
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # type: ignore[attr-defined]
        for link in self._links:
            link.send(self._store.port)
        for link in self._links:
            link.recv()

    def _watch(self) -> None:
        wait([process.sentinel for process in self._processes])
        for process in self._processes:
            process.kill()
        os._exit(1)

    def call(self, method: str, *arguments: Any) -> Any:
        with self._lock:
            for link in self._links:
                link.send((method, arguments))
            answers = [link.recv() for link in self._links]
        return answers[0]


def text_of(body: bytes) -> bytes:
    request = json.loads(body)
    text = request.get("text") if isinstance(request, dict) else None
    if not isinstance(text, str) or len(text.encode()) > MAX_BYTES:
        raise ValueError(f"the body must be an object whose `text` is a string of at most {MAX_BYTES} bytes")
    return text.encode()


def serve(ranks: Ranks, port: int) -> None:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            if self.path in ("/health", "/timing"):
                self.reply(200, ranks.call("timing") if self.path == "/timing" else {"status": "ok"})
            else:
                self.reply(404, {"error": "there is no such path"})

        def do_POST(self) -> None:
            try:
                body = self.rfile.read(max(int(self.headers.get("Content-Length", 0)), 0))
                if self.path == "/embed":
                    self.reply(200, ranks.call("embed", text_of(body)))
                else:
                    self.reply(404, {"error": "there is no such path"})
            except ValueError as error:
                self.reply(400, {"error": str(error)})

        def reply(self, status: int, answer: dict[str, Any]) -> None:
            body = json.dumps(answer).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serves /embed, /timing and /health on loopback.")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--port", type=int, default=8001)
    options = parser.parse_args()
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo")  # an address that every host has, so that a snapshot can travel
    serve(Ranks(options.ranks), options.port)
