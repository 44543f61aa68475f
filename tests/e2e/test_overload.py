"""One client, one worker or the reader of the log cannot hurt the others."""

import contextlib
import fcntl
import http.client
import json
import os
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from support.server import PATIENCE_S, wait_for, write_config

MIB = 1 << 20


def connect(server):
    host, _, port = server.url.removeprefix("http://").partition(":")
    return socket.create_connection((host, int(port)), timeout=PATIENCE_S)


def answer_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


def peak_bytes(server):
    status = Path(f"/proc/{server.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


def skip_under_a_sanitizer(server):
    if psutil.Process(server.pid).memory_info().vms > 1 << 40:
        pytest.skip("a sanitizer's own memory hides the supervisor's")


def test_large_bodies_take_turns_in_a_bounded_memory(serving, mirror):
    server = serving({"a": mirror("a"), "b": mirror("b")}, limits={"max_buffered": "8MiB", "read_timeout": PATIENCE_S})
    skip_under_a_sanitizer(server)
    before = peak_bytes(server)
    body = b'{"input":[' + b"{}," * (MIB // 12) + b'"' + b"x" * (2 * MIB) + b'"],"model":"b"}'
    with ThreadPoolExecutor(40) as pool:
        answers = list(pool.map(lambda _: server.http.post("/v1/embeddings", content=body).json(), range(40)))
    assert all((answer["name"], answer["bytes"]) == ("b", len(body)) for answer in answers)
    assert peak_bytes(server) - before < 32 * MIB


def test_a_failed_allocation_fails_one_request(serving, tiny_engine):
    server = serving({"chat": tiny_engine}, limits={"max_body": "1GiB"})
    skip_under_a_sanitizer(server)
    process = psutil.Process(server.pid)
    process.rlimit(resource.RLIMIT_AS, (process.memory_info().vms + 256 * MIB, resource.RLIM_INFINITY))
    with connect(server) as greedy:
        greedy.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % (1024 * MIB))
        status, answer = answer_on(greedy)
    assert status == 503 and "no memory" in answer["error"]["message"]
    assert server.text()


def test_idle_connections_leave_descriptors_for_recovery_commands_and_health(serving, mirror):
    server = serving({"app": mirror()}, options={"wrapper": ["prlimit", "--nofile=256"]})
    assert "raise `ulimit -n`" in server.log()
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(connect(server))
        with connect(server) as probe:
            probe.sendall(b"GET /health/live HTTP/1.0\r\n\r\n")
            assert answer_on(probe)[0] == 200
        assert server.kill_worker()["route"] == "cold"
        assert len(server.events("death")) <= 1
        wait_for(lambda: server.http.get("/").status_code == 200, "an idle connection to give way")


def test_a_log_that_nobody_reads_stops_nothing(start, mirror, tmp_path):
    os.mkfifo(tmp_path / "log")
    reader = os.open(tmp_path / "log", os.O_RDONLY | os.O_NONBLOCK)
    fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, 4096)
    config = write_config(tmp_path / "stoker.toml", {"app": mirror()})
    server = start("run", "-c", config, wrapper=["sh", "-c", 'exec "$@" 2>"$0"', tmp_path / "log"])
    reloads = 2 * 4096 // len(f"2000-01-01T00:00:00.000Z reloaded {config}")
    for _ in range(reloads):
        server.cli("reload")
    assert server.get()["name"] == "app"

    log = bytearray()

    def all_lines_came():
        with contextlib.suppress(BlockingIOError):
            log.extend(os.read(reader, 4096))
        return log.count(b" reloaded ") == reloads

    wait_for(all_lines_came, "the lines that were queued")
    for _ in range(reloads):
        server.cli("reload")
    server.close()
    os.close(reader)


def test_a_flood_of_output_gets_a_small_share_of_the_supervisor(serving, mirror):
    server = serving({"app": mirror()})
    server.get("/flood")
    log = server.state / "logs/app.log"
    wait_for(lambda: log.exists() and log.stat().st_size > MIB, "the flood")
    assert psutil.Process(server.pid).cpu_percent(interval=1) < 30
    assert server.get()["name"] == "app"


def test_half_a_request_is_carried_through_an_exec(serving, mirror, tiny_engine):
    server = serving({"chat": tiny_engine, "app": mirror(path_prefix="/app")}, api_key="k")
    body = json.dumps({"model": "chat", "prompt": "A", "max_tokens": 1, "user": "x" * 100_000}).encode()
    head = b"POST %s HTTP/1.1\r\nHost: h\r\nx-api-key: k\r\nContent-Length: %d\r\n\r\n"
    large, small = head % (b"/v1/completions", len(body)) + body, head % (b"/app/x", 4) + b"body"
    cuts = [(large, 13), (large, len(large) - 50_000), (small, len(small) - 2)]
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(connect(server)) for _ in cuts]
        for connection, (request, cut) in zip(connections, cuts, strict=True):
            connection.sendall(request[:cut])
        server.cli("reload", "--exec")
        for connection, (request, cut) in zip(connections, cuts, strict=True):
            connection.sendall(request[cut:])
            assert answer_on(connection)[0] == 200
