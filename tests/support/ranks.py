import re
import sys
from pathlib import Path

import psutil

from support.paths import ROOT
from support.server import wait_for

SERVER = ROOT / "tests/e2e/ranks_server.py"
RANK_MIB = 9  # the default weights, two mailboxes, and a page outside the slabs


def ranks_program(ranks=2, *arguments, **keys):
    """The keys of a worker that runs ranks_server.py with a GPU for each rank."""
    command = [sys.executable, "-S", SERVER, "${PORT}", "-tp", str(ranks), *arguments]
    defaults = {"command": command, "ready": "/health", "canary": {"path": "/ring/canary", "pointer": "/mail"}}
    defaults |= {"recovery": ["snapshot"], "ignore_files": ["faults"], "restart_backoff": "1ms"}
    return defaults | ({} if {"devices", "preset"} & keys.keys() else {"gpus": ranks}) | keys


def ring(server, word="hello", prefix=""):
    """Checks that the word passes from each rank to the next through both mailboxes. Returns the whole answer."""
    answer = server.get(f"{prefix}/ring/{word}")
    ranks = len(answer["mail"])
    assert answer["mail"] == [[f"{word} from weights {(rank - 1) % ranks}"] * 2 for rank in range(ranks)]
    return answer


def ranks_of(pid):
    """In the order of the pids that they know themselves by, which a restore keeps."""

    def inner_pid(rank):
        return int(re.search(r"^NSpid:.*\t(\d+)$", Path(f"/proc/{rank.pid}/status").read_text(), re.MULTILINE)[1])

    return sorted(psutil.Process(pid).children(), key=inner_pid)


def expect_used(fake_host, mib):
    wait_for(lambda: fake_host.used_mib_of(range(len(mib))) == mib, f"the GPUs to hold {mib} MiB")


def has_route(server, route, name=None):
    return next(each["available"] for each in server.worker(name)["routes"] if each["route"] == route)
