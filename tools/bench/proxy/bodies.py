#!/usr/bin/env python3
"""Many clients send a running supervisor large bodies at once, while another times small requests beside them."""

import argparse
import http.client
import json
import resource
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MIB = 1 << 20


def post(address: str, body: bytes) -> int:
    """The status, or 0 if the connection broke."""
    connection = http.client.HTTPConnection(address, timeout=600)
    try:
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        response.read()
        return response.status
    except (OSError, http.client.HTTPException):
        return 0
    finally:
        connection.close()


def time_small_request(address: str, model: str) -> float:
    """In milliseconds, after a pause that keeps the timing itself from being the load."""
    time.sleep(0.01)
    began = time.perf_counter()
    status = post(address, json.dumps({"model": model, "prompt": "Hello", "max_tokens": 4, "temperature": 0}).encode())
    if status != 200:
        raise SystemExit(f"a small request got the status {status}")
    return 1000 * (time.perf_counter() - began)


def describe(times_ms: list[float]) -> str:
    return f"median {statistics.median(times_ms):.2f} ms, worst {max(times_ms):.2f} ms, of {len(times_ms)}"


def peak_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", help="HOST:PORT")
    parser.add_argument("pid", type=int, help="the supervisor's")
    parser.add_argument("model", help="for the large bodies")
    parser.add_argument("--small-model", help="for the small requests, if it is another")
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--body-mib", type=float, default=16)
    parser.add_argument("--cap-mib", type=int, help="limit the supervisor's address space to this, for good")
    options = parser.parse_args()
    if options.cap_mib:
        resource.prlimit(options.pid, resource.RLIMIT_AS, (options.cap_mib * MIB, options.cap_mib * MIB))

    # `model` comes last, so that all of the body has to be scanned.
    start, end = b'{"prompt":"', f'","model":{json.dumps(options.model)}}}'.encode()
    body = start + b"a" * (int(options.body_mib * MIB) - len(start) - len(end)) + end
    small_model = options.small_model or options.model
    alone = [time_small_request(options.address, small_model) for _ in range(100)]
    beside: list[float] = []
    began = time.perf_counter()
    with ThreadPoolExecutor(options.clients) as pool:
        uploads = [pool.submit(post, options.address, body) for _ in range(options.clients)]
        while not beside or not all(upload.done() for upload in uploads):
            beside.append(time_small_request(options.address, small_model))
    print(f"large bodies: {time.perf_counter() - began:.1f} s, statuses {dict(Counter(u.result() for u in uploads))}")
    print(f"the supervisor's peak: {peak_mib(options.pid):.0f} MiB resident")
    print(f"small requests alone:  {describe(alone)}")
    print(f"small requests beside: {describe(beside)}")


if __name__ == "__main__":
    main()
