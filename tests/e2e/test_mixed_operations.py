"""Operators, faults and swaps at once, in a seeded order. STOKER_TEST_SEEDS asks for more orders."""

import contextlib
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from support.models import seeded_model, stoker_model
from support.server import is_running, wait_for, write_config
from support.streams import Stream

SEEDS = range(int(os.environ.get("STOKER_TEST_SEEDS", "3")))
OPERATORS = 2
NAMES = ["a", "b", "c"]
REQUEST = {"prompt": list(range(10, 100)), "max_tokens": 150, "ignore_eos": True, "temperature": 0}


class Turns:
    """Lets commands overlap, but for those of which one would rightly fail: every command here must succeed."""

    def __init__(self):
        self.file = threading.Lock()  # a newer reload or exec supersedes an older one
        self.moves = threading.Lock()  # and so does a newer migration
        self._commands = threading.Semaphore(OPERATORS)
        self._killing = threading.Lock()

    def command(self):
        return self._commands

    @contextlib.contextmanager
    def no_command(self):
        """A command fails if its own instance or copier is killed; the tests of each command cover that."""
        with self._killing, contextlib.ExitStack() as held:
            for _ in range(OPERATORS):
                held.enter_context(self._commands)
            yield


def kill_one(server, choices, name):
    with contextlib.suppress(psutil.Error):
        if found := [each for each in server.descendants() if each.name() == name]:
            victim = choices.choice(found)
            victim.kill()
            wait_for(lambda: not is_running(victim.pid), "the victim to die")


def stall(server):
    """As on a busy host, many events then come due at once."""
    os.kill(server.pid, signal.SIGSTOP)
    server.cli("events")  # it needs no supervisor, and takes a while
    os.kill(server.pid, signal.SIGCONT)


def operate(server, turns, seed, devices, victims, snapshots, edit=None):
    choices = random.Random(seed)
    for _ in range(12):
        name = choices.choice(NAMES)
        action = choices.choice(
            [
                ["park", name],
                ["wake", name],
                ["migrate", name, "--to", choices.choice(devices[1:]), "--force"],
                ["scale", name, choices.choice([1, 2])],
                ["restart", name],
                ["reload", "--exec"],
                ["drain", choices.choice(devices)],
                "stall",
                *victims,
                *([["reload"]] if edit else []),
                *([["snapshot", "create", name], ["snapshot", "prune", "--keep", 0]] if snapshots else []),
            ]
        )
        if action == "stall":
            stall(server)
        elif isinstance(action, str):
            with turns.no_command():
                kill_one(server, choices, action)
        else:
            alone = {"reload": turns.file, "migrate": turns.moves, "drain": turns.moves}
            with alone.get(action[0], contextlib.nullcontext()), turns.command():
                if action == ["reload"]:
                    edit(name, choices)
                server.cli(*action)


def mix(server, ask, seed, **choices):
    """Two operators work while a client of each worker repeats `ask(name)`. The first of `devices` may be too small
    for all the workers, and each of the others has room for them twice over."""
    turns = Turns()
    done = threading.Event()

    def keep_asking(name):
        while not done.is_set():
            ask(name)

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(keep_asking, name) for name in NAMES]
        try:
            for operator in [
                pool.submit(operate, server, turns, f"{seed} {index}", **choices) for index in range(OPERATORS)
            ]:
                operator.result()
        finally:
            done.set()
        for client in clients:
            client.result()


def stop_all(server):
    for name in NAMES:
        server.cli("stop", name)
    wait_for(lambda: len(server.descendants()) == len(server.driver_helpers()), "the processes")
    assert not [file for file in os.scandir(f"/proc/{server.pid}/fd") if "memfd" in os.readlink(file)]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("snapshots", [False, True])
def test_every_stream_is_whole_and_all_is_given_back(start, tmp_path, snapshots, seed):
    model = stoker_model(seeded_model())
    kv_cache = 40 * model["page_bytes"]
    keys = {"model": seeded_model(), "device": "cpu:0", "threads": 1, "kv_cache": kv_cache, "restart_limit": 1000}
    keys |= {"recovery": ["standby", "snapshot" if snapshots else "cold"], "standby": 0, "restart_backoff": 0}
    workers = {"a": keys, "b": keys | {"standby": 1}, "c": keys | {"park_after": "20ms"}}
    each = model["weights_bytes"] + kv_cache
    settings = {"cpu_devices": [each * 5 // 2, each * 9, each * 9], "park_memory": each * 2}
    server = start("run", "-c", write_config(tmp_path / "stoker.toml", workers, **settings))
    expected = Stream(server, model="a", **REQUEST).finish().token_ids

    def ask(name):
        assert Stream(server, model=name, **REQUEST).finish().token_ids == expected

    def edit(name, choices):
        # A change of `device` brings a worker that has migrated back among those that swap.
        workers[name] = workers[name] | {
            "max_sequences": choices.randrange(4, 16),
            "device": choices.choice(["cpu:0", "cpu:1"]),
        }
        write_config(tmp_path / "stoker.toml", workers, **settings)

    victims = ["stoker-worker", "stoker-copier"]
    mix(server, ask, seed, devices=["cpu:0", "cpu:1", "cpu:2"], victims=victims, snapshots=snapshots, edit=edit)
    for name in NAMES:
        wait_for(lambda name=name: server.worker(name)["kv"]["in_use"] == 0, "the pages")
    stop_all(server)


@pytest.mark.parametrize("seed", SEEDS)
def test_programs_keep_their_regions_and_give_all_back(on_fake_gpus, fake_host, gpu_program, seed):
    keys = gpu_program(8, 16, retry_safe=True, restart_limit=1000, restart_backoff=0)
    own = {"a": {"parked": 1}, "b": {"standby": 1}, "c": {"park_after": "20ms"}}
    workers = {name: keys | {"path_prefix": f"/{name}"} | own[name] for name in NAMES}
    server = on_fake_gpus(workers, gpus=3, settings={"park_memory": "64MiB"})
    last = {name: server.get(f"/{name}") for name in NAMES}

    def ask(name):
        answer = server.get(f"/{name}")
        assert answer["secret"] == last[name]["secret"] and answer["count"] > last[name]["count"]
        last[name] = answer
        server.worker(name)  # a pause, in which c may park

    victims = [Path(sys.executable).name, "stoker-copier", "stoker-driver"]
    mix(server, ask, seed, devices=["cuda:0", "cuda:1", "cuda:2"], victims=victims, snapshots=True)
    stop_all(server)
    wait_for(lambda: not any(map(fake_host.used_mib, range(3))), "the GPUs' memory")
