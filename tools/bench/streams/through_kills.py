#!/usr/bin/env python3
"""Measures the streams of a vLLM or llama-server that a running supervisor keeps, and kills that worker to do so.

journal: output tokens a second through the front door, against the same load sent straight to the instance.
lone:    the longest gap in a greedy stream whose instance is killed, and whether its answer is the undisturbed one.
kills:   many streams, each followed by another when it ends, through many kills.

It exits with 1 if a stream failed. It needs psutil.
"""

import argparse
import asyncio
import itertools
import json
import random
import signal
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import psutil  # type: ignore[import-untyped]

PATIENCE_S = 120


@dataclass
class Stream:
    """One completion. Its bytes are parsed only afterwards, so that the client does not limit the throughput."""

    request: dict[str, Any]
    pieces: list[bytes] = field(default_factory=list)
    times: list[float] = field(default_factory=list)

    async def run(self, url: str) -> "Stream":
        address = urlsplit(url)
        body = json.dumps(self.request).encode()
        head = f"POST {address.path}/v1/completions HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        writer.write(f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        while piece := await asyncio.wait_for(reader.read(1 << 16), PATIENCE_S):
            self.pieces.append(piece)
            self.times.append(time.perf_counter())
        writer.close()
        return self

    def events(self) -> list[Any]:
        """Raises ValueError unless the response is a whole stream."""
        head, _, chunked = b"".join(self.pieces).partition(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200"):
            raise ValueError(repr((head[:12], chunked[:300])))
        lines = [line for line in b"".join(chunked.split(b"\r\n")[1::2]).split(b"\n") if line]
        if lines[-1:] != [b"data: [DONE]"]:
            raise ValueError(f"it ends with {lines[-1:]!r:.300}")
        return [json.loads(line.removeprefix(b"data: ")) for line in lines[:-1]]

    def fault(self) -> str | None:
        try:
            events = self.events()
        except ValueError as error:
            return str(error)
        if any("error" in event for event in events):
            return str(events[-1])
        counts = {self.request["max_tokens"], events[-1]["usage"]["completion_tokens"]}
        if ids := [token for event in events for choice in event["choices"] for token in choice.get("token_ids") or []]:
            counts.add(len(ids))
        if len(counts) > 1 or len({event["id"] for event in events}) > 1:
            return f"it has several ids, or these counts of its tokens: {counts}"
        return None

    def longest_gap_s(self) -> float:
        """The first piece may be only the head."""
        return max((later - earlier for earlier, later in itertools.pairwise(self.times[1:])), default=0)

    def choices_made(self) -> list[tuple[Any, float]]:
        """Each token, and how far the second best log-probability lay below the best."""
        made = []
        for choice in (choice for event in self.events() for choice in event["choices"] if choice["logprobs"]):
            if "content" in choice["logprobs"]:  # llama-server's form
                places = choice["logprobs"]["content"]
                tops = [(place["id"], [each["logprob"] for each in place["top_logprobs"]]) for place in places]
            else:
                scores = [list(top.values()) for top in choice["logprobs"]["top_logprobs"]]
                tops = list(zip(choice["token_ids"], scores, strict=True))
            made += [(token, max(top) - sorted(top)[-2]) for token, top in tops]
        return made


async def until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit("the streams have stopped")
        await asyncio.sleep(0.002)


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.random = random.Random(0)
        self.killed: list[int] = []
        self.faults: list[str] = []

    def new_stream(self, prompt_tokens: int, output_tokens: int, **more: Any) -> Stream:
        request = {"prompt": [self.random.randrange(100, 30000) for _ in range(prompt_tokens)], "temperature": 0}
        request |= {"max_tokens": output_tokens, "ignore_eos": True}
        request |= {"stream": True, "stream_options": {"include_usage": True}}
        return Stream(request | ({"model": self.options.model} if self.options.model else {}) | more)

    def check(self, streams: list[Stream]) -> int:
        faults = [fault for stream in streams if (fault := stream.fault())]
        self.faults += faults
        return len(faults)

    async def status(self) -> Any:
        command = [self.options.stoker, "status", "--json", "--state-dir", self.options.state_dir]
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        workers = json.loads((await process.communicate())[0])["workers"]
        return next(worker for worker in workers if worker["name"] == self.options.worker)

    async def replica(self) -> psutil.Process:
        """The active instance, once the standbys are there too."""
        deadline = time.monotonic() + PATIENCE_S
        while time.monotonic() < deadline:
            instances = (await self.status())["instances"]
            ready = [each for each in instances if each["state"] == "ready" and each["pid"] not in self.killed]
            active = [each["pid"] for each in ready if each["role"] == "active"]
            if active and len(ready) - len(active) >= self.options.standby:
                return psutil.Process(active[0])
            await asyncio.sleep(0.05)
        raise SystemExit(f"{self.options.worker} has no replica with {self.options.standby} standbys")

    def choose_victim(self, replica: psutil.Process) -> psutil.Process:
        """vLLM's server and its engine in turn."""
        self.killed.append(replica.pid)
        engines = [child for child in replica.children(recursive=True) if "EngineCor" in child.name()]
        return engines[0] if engines and len(self.killed) % 2 == 0 else replica

    async def throughput(self, url: str) -> float:
        options = self.options
        streams = [self.new_stream(options.prompt_tokens, options.output_tokens) for _ in range(options.streams)]
        began = time.perf_counter()
        await asyncio.gather(*(stream.run(url) for stream in streams))
        seconds = time.perf_counter() - began
        self.check(streams)
        return float(options.streams * options.output_tokens / seconds)

    async def journal(self) -> None:
        port = next(each.laddr.port for each in (await self.replica()).net_connections() if each.status == "LISTEN")
        rates: dict[str, list[float]] = {self.options.url: [], f"http://127.0.0.1:{port}": []}
        await self.throughput(self.options.url)
        for turn in range(self.options.rounds):
            for url in list(rates)[:: -1 if turn % 2 else 1]:
                rates[url].append(await self.throughput(url))
        ours, direct = (statistics.median(each) for each in rates.values())
        print(f"journal: {ours:,.0f} tokens/s, and {direct:,.0f} direct: it costs {1 - ours / direct:.2%}")
        print("  each round:", *(" ".join(f"{rate:.0f}" for rate in each) for each in rates.values()), sep="\n    ")

    async def lone(self) -> None:
        tokens = self.options.lone_tokens
        gaps = []
        for _ in range(self.options.rounds):
            stream = self.new_stream(self.options.context - tokens // 2, tokens, logprobs=2, return_token_ids=True)
            stream.request["return_tokens_as_token_ids"] = True  # two tokens may have the same text
            victim = self.choose_victim(await self.replica())
            reading = asyncio.create_task(stream.run(self.options.url))
            await until(lambda: len(stream.pieces) > tokens // 2 or reading.done())  # noqa: B023
            if reading.done():
                raise SystemExit("the lone stream ended before the kill")
            victim.send_signal(signal.SIGKILL)
            await reading
            undisturbed = await Stream(stream.request).run(self.options.url)
            if self.check([stream, undisturbed]):
                continue
            gaps.append(stream.longest_gap_s())
            pairs = enumerate(zip(stream.choices_made(), undisturbed.choices_made(), strict=False))
            differences = (
                f"differs from token {i}, where the two best were {theirs[1]:.3f} apart"
                for i, (ours, theirs) in pairs
                if ours[0] != theirs[0]
            )
            print(f"  a gap of {gaps[-1]:.3f} s; the answer {next(differences, 'is the same')}")
        if gaps:
            print(f"lone: the longest gap is {statistics.median(gaps):.3f} s in the median, {max(gaps):.3f} s at worst")

    async def kills(self) -> None:
        options = self.options
        streams: list[Stream] = []
        running: dict[int, Stream] = {}
        killing = True

        async def keep_streaming(client: int) -> None:
            while killing:
                running[client] = self.new_stream(options.prompt_tokens, options.output_tokens, return_token_ids=True)
                streams.append(running[client])
                await running[client].run(options.url)

        clients = asyncio.gather(*map(keep_streaming, range(options.streams)))
        cut = 0
        for _ in range(options.kills):
            replica = await self.replica()
            since = time.perf_counter()

            def flowing(since: float = since) -> int:
                return sum(len(each.times) > 2 and each.times[-1] > since for each in running.values())

            await until(lambda: flowing() == options.streams)
            cut += flowing()
            self.choose_victim(replica).send_signal(signal.SIGKILL)
        killing = False
        await clients
        gap = max(stream.longest_gap_s() for stream in streams)
        print(f"kills: {options.kills} kills cut {cut} answers; {self.check(streams)} of {len(streams)} streams failed")
        print(f"  the longest gap is {gap:.3f} s")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="of the supervisor, with the worker's path_prefix if it has one")
    parser.add_argument("state_dir")
    parser.add_argument("worker")
    parser.add_argument("--stoker", default="stoker", help="the program")
    parser.add_argument("--model", help="needed if the supervisor has several workers")
    parser.add_argument("--only", nargs="+", choices=["journal", "lone", "kills"], default=["journal", "lone", "kills"])
    parser.add_argument("--standby", type=int, default=1, help="how many to wait for before each kill")
    parser.add_argument("--rounds", type=int, default=4, help="of journal and lone")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--output-tokens", type=int, default=384)
    parser.add_argument("--context", type=int, default=1024, help="of the lone stream at the kill")
    parser.add_argument("--lone-tokens", type=int, default=128)
    bench = Bench(parser.parse_args())
    for row in bench.options.only:
        await getattr(bench, row)()
    if bench.faults:
        raise SystemExit("\n".join(sorted(set(bench.faults))[:10]))


if __name__ == "__main__":
    asyncio.run(main())
