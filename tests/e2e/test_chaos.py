"""Many streams, many faults of every kind, and nothing lost."""

import collections
import contextlib
import itertools
import json
import os
import random
import re
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from support.faults import FAULTY_GPU, ILLEGAL_ADDRESS
from support.gpu import used_gpu_mib
from support.server import wait_for
from support.streams import Stream

STREAMS = 32
CREW = {"active": 2, "standby": 2, "parked": 1}
# The slowest are a restart, which restores two instances and may meet a stopped one, and the loss of every instance.
FAULT_LIMIT_S = 45
MASK = 2**64 - 1


def mix_bits(bits):
    bits = ((bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9) & MASK
    bits = ((bits ^ (bits >> 27)) * 0x94D049BB133111EB) & MASK
    return bits ^ (bits >> 31)


def drawn_in_place(seed, prompt, token_ids):
    """Whether each token was drawn at the position where the client has it.

    At a high temperature a token wins only if its random number, which depends on the seed, the position and the token
    alone (kernels/common/sampling.h), is among the largest; a small one wins about once in 100,000 draws. After a lost
    or repeated token, the numbers are uniform.
    """
    counters = (((len(prompt) - 1 + i) << 32 | token) + 1 for i, token in enumerate(token_ids))
    numbers = (mix_bits((mix_bits(seed) + 0x9E3779B97F4A7C15 * counter) & MASK) for counter in counters)
    return sum(number < MASK // 8 for number in numbers) <= 1


def make_request(seed):
    choices = random.Random(seed)
    shared = random.Random(seed % 3).choices(range(10, 1000), k=150)
    prompt = shared + choices.choices(range(10, 1000), k=choices.randrange(1, 200))
    sampling = {"temperature": 2, "top_p": 1, "top_k": 0, "seed": seed}
    return {"prompt": prompt, "max_tokens": choices.randrange(100, 500), "ignore_eos": True} | sampling


ACTIVE = [("active", "ready")]
SPARE = [("standby", "ready"), ("standby", "parked")]
NEWCOMER = [("active", "starting"), ("standby", "starting")]

# Each fault that is a signal, and the instances that it may fall on.
SIGNALS = {
    "kill": (signal.SIGKILL, ACTIVE),
    "segfault": (signal.SIGSEGV, ACTIVE),
    "stop": (signal.SIGSTOP, ACTIVE),
    "illegal_address": (ILLEGAL_ADDRESS, ACTIVE),
    "kill_spare": (signal.SIGKILL, SPARE),
    "kill_newcomer": (signal.SIGKILL, NEWCOMER),
}


class Saboteur:
    """Faults come faster than spares are made, so on a GPU most cost a restore by the driver: half a second or more."""

    def __init__(self, server, device, report):
        self.server = server
        self.report = report
        self.choices = random.Random(1)
        self.done = collections.Counter()
        self.faults = ["kill"] * 6 + ["segfault", "stop", "kill_spare", "kill_newcomer", "restart"]
        if device != "cpu":
            self.faults += ["illegal_address", "kill_helper"]
        self.began = time.monotonic()

    def strike(self):
        """Makes one fault and waits until tokens flow again, so that the next falls on live streams."""
        worker, struck = self.server.worker(), time.monotonic()
        while not self.inflict(fault := self.choices.choice(self.faults), worker["instances"]):
            worker = self.server.worker()
        self.done[fault] += 1
        self.until_tokens_flow(f"fault {self.done.total()}, {fault}")
        now = time.monotonic()
        self.report(
            f"fault {self.done.total():3} {fault:15} took {now - struck:5.2f} s, {now - self.began:5.1f} s in all"
        )

    def inflict(self, fault, instances):
        """False if there is nothing for it to fall on."""
        try:
            if fault == "restart":
                self.server.cli("restart", "chat", expect=None, timeout=FAULT_LIMIT_S)  # a death may make it fail
                return True
            if fault == "kill_helper":
                return bool([helper.kill() for helper in self.server.driver_helpers()])
            number, kinds = SIGNALS[fault]
            victims = [each["pid"] for each in instances if (each["role"], each["state"]) in kinds]
            if victims:
                os.kill(self.choices.choice(victims), number)
            return bool(victims)
        except (ProcessLookupError, psutil.NoSuchProcess):
            return False
        except subprocess.TimeoutExpired:
            self.give_up(f"fault {self.done.total() + 1}, a restart, has not ended")

    def until_tokens_flow(self, since):
        tokens = self.server.worker()["tokens"]["generated"] + self.choices.randrange(20, 400)
        try:
            wait_for(lambda: self.server.worker()["tokens"]["generated"] >= tokens, "tokens", FAULT_LIMIT_S)
        except AssertionError:
            self.give_up(f"tokens have not flowed since {since}")

    def give_up(self, what):
        lines = [f"{what}, after {FAULT_LIMIT_S} s", json.dumps(self.server.worker())]
        for process in self.server.descendants():
            with contextlib.suppress(psutil.Error, OSError):
                waits_in = Path(f"/proc/{process.pid}/wchan").read_text()
                lines.append(f"{process.pid} {process.name()}: {process.status()} in {waits_in}")
        lines.append(self.server.cli("events", "--lines", 10).stdout)
        self.report("\n".join(lines))  # at once: the clients may take long to end
        pytest.fail(lines[0])


def resources(server):
    """Counted by kind. Idle driver helpers come and go, so they and their sockets are left out."""
    helpers = len(server.driver_helpers())
    server.descriptors()  # which waits for the control connections to close
    held = collections.Counter()
    for link in Path(f"/proc/{server.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            held[re.sub(r"[0-9a-f]{16}|\d+", "N", str(link.readlink()))] += 1
    held["socket:[N]"] -= helpers
    held["processes"] = len(server.descendants()) - helpers
    held["pages"] = server.worker()["kv"]["in_use"]
    return held


@pytest.mark.whole_gpu
@pytest.mark.timeout(900)
def test_chaos(engine, device, capsys):
    faults = 25 if device == "cpu" else 200
    server = engine(
        device,
        replicas=CREW["active"],
        standby=CREW["standby"],
        parked=CREW["parked"],
        restart_limit=1000,
        restart_backoff="1ms",
        stall_timeout="2s",
        driver_timeout="15s",  # a call on a process that is killed meanwhile may never return
        options={"env": FAULTY_GPU},
    )
    server.wait(**CREW)
    at_start = resources(server)
    gpu_mib_at_start = device != "cpu" and used_gpu_mib()

    seeds, over, finished = itertools.count(), threading.Event(), {}

    def client():
        while not over.is_set():
            request = make_request(seed := next(seeds))
            stream = Stream(server, **request).finish()
            assert len(stream.token_ids) == stream.usage()["completion_tokens"] == request["max_tokens"]
            assert drawn_in_place(seed, request["prompt"], stream.token_ids)
            finished[seed] = stream.token_ids

    def report(line):
        """A GPU's run takes minutes, and may be cut off before pytest shows what it has captured."""
        with contextlib.nullcontext() if device == "cpu" else capsys.disabled():
            print(line, flush=True)

    saboteur = Saboteur(server, device, report)
    with ThreadPoolExecutor(STREAMS) as pool:
        clients = [pool.submit(client) for _ in range(STREAMS)]
        try:
            saboteur.until_tokens_flow("the start")
            while saboteur.done.total() < faults and not any(each.done() for each in clients):
                saboteur.strike()
        finally:
            over.set()
        for each in clients:
            each.result()

    routes = collections.Counter(event["route"] for event in server.events("recovery"))
    moved = sum(death["requests"] for death in server.events("death"))
    print(f"{len(finished)} requests, {moved} hand-overs; faults {dict(saboteur.done)}; recoveries {dict(routes)}")
    assert moved >= faults
    assert not drawn_in_place(0, make_request(0)["prompt"], finished[0][1:])
    if device == "cpu":  # where no bit depends on the batch
        for seed in list(finished)[::8]:
            assert Stream(server, **make_request(seed)).finish().token_ids == finished[seed]

    server.http.close()
    server.wait(**CREW)
    # Any one count, the first too, may include a descriptor that a thread is about to close.
    try:
        wait_for(lambda: not resources(server) - at_start, "the dead to be reaped", patience=15)
    except AssertionError:
        pytest.fail(f"the supervisor has more than at the start: {resources(server) - at_start}")
    if device != "cpu":
        print(f"GPU memory: {gpu_mib_at_start} MiB before, {used_gpu_mib()} MiB after")
        assert used_gpu_mib() == pytest.approx(gpu_mib_at_start, abs=128)  # less than any one instance holds
