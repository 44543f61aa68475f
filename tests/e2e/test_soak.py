"""Many requests leave the supervisor as they found it."""

import asyncio
import json
import random

import psutil
import pytest
from support.models import seeded_model
from support.server import wait_for, write_config

CLIENTS = 32


async def ask_many(address, count, choices):
    """On kept-alive connections; one request in twenty is a stream that is hung up on."""
    writer = None
    for _ in range(count):
        if writer is None:
            reader, writer = await asyncio.open_connection(*address)
        hang_up = choices.random() < 0.05
        prompt = choices.choices(range(10, 1000), k=3)
        body = json.dumps({"prompt": prompt, "max_tokens": 100 if hang_up else 1, "stream": hang_up})
        writer.write(f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        assert head.startswith(b"http/1.1 200"), head
        if hang_up:
            writer.close()
            writer = None
        else:
            await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
    if writer:
        writer.close()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_100000_requests_with_disconnects_and_reloads(start, tmp_path):
    def configure(round_):
        keys = {"model": seeded_model(), "device": "cpu", "threads": 1, "kv_cache": "16MiB"}
        return write_config(tmp_path / "stoker.toml", {"chat": keys | {"max_sequences": 64 + round_ % 2}})

    async def play(round_):
        configure(round_)
        clients = [ask_many(address, 10_000 // CLIENTS + 1, random.Random(f"{round_} {i}")) for i in range(CLIENTS)]
        await asyncio.gather(asyncio.to_thread(server.cli, "reload"), *clients)

    server = start("run", "-c", configure(-1))
    server.wait()
    address = server.url.removeprefix("http://").split(":")
    supervisor = psutil.Process(server.pid)
    descriptors = server.descriptors()
    resident_bytes = []
    for round_ in range(10):
        asyncio.run(play(round_))
        wait_for(lambda: server.descriptors() <= descriptors, "the descriptors to be closed", patience=20)
        resident_bytes.append(supervisor.memory_info().rss)
    assert server.worker()["kv"]["in_use"] == 0
    # A leak of 32 bytes a request would show. The first rounds grow the allocator's arenas.
    assert resident_bytes[-1] - resident_bytes[2] < 70_000 * 32, resident_bytes
