"""A real supervisor in a state folder of its own, driven as a user would drive it."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from datetime import datetime, timezone
from pathlib import Path

import httpx
import psutil

from support.paths import STOKER

PATIENCE_S = 120


def wait_for(look, what, patience=PATIENCE_S):
    """Returns the first true value that `look` gives."""
    deadline = time.monotonic() + patience
    pause = 0.001
    while not (value := look()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return value


def stoker(*arguments, expect=0, timeout=PATIENCE_S, **options):
    command = [STOKER, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False, **options)
    assert expect in (None, result.returncode), f"{command} exited with {result.returncode}: {result.stderr}"
    return result


def toml_value(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml_value(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml_value, value)) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value)


def write_config(path, workers, **settings):
    lines = [f"{key} = {toml_value(value)}" for key, value in ({"listen": "127.0.0.1:0"} | settings).items()]
    for name, keys in workers.items():
        lines += [f"[workers.{name}]", *(f"{key} = {toml_value(value)}" for key, value in keys.items())]
    path.write_text("\n".join(lines) + "\n")
    return path


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    wait_for(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED, "the process to stop")


class Server:
    """`stoker ARGUMENTS`, running. Methods without a worker's name are about the first worker."""

    def __init__(self, state, *arguments, env=None, wrapper=(), stdin=subprocess.DEVNULL, **options):
        self.state = Path(state)
        self.log_path = self.state.with_name(f"{self.state.name}-{time.monotonic_ns()}.log")
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                [*wrapper, STOKER, *map(str, arguments)],
                env=os.environ | {"STOKER_STATE_DIR": str(state)} | (env or {}),
                stdin=stdin,
                stdout=log,
                stderr=log,
                **options,
            )
        self.ended_on_purpose = False
        status = wait_for(self._first_status, "the control socket")
        self.pid = status["pid"]
        self.url = "http://" + status["listen"]
        self.http = httpx.Client(
            base_url=self.url, timeout=PATIENCE_S, trust_env=False, limits=httpx.Limits(max_connections=None)
        )

    def _first_status(self):
        assert self.process.poll() is None, self.log()
        result = self.cli("status", "--json", expect=None)
        return result.returncode == 0 and json.loads(result.stdout)

    def cli(self, *arguments, **options):
        return stoker(*arguments, "--state-dir", self.state, **options)

    def ask(self, *arguments):
        return json.loads(self.cli(*arguments, "--json").stdout)

    def log(self):
        return self.log_path.read_text()

    def events(self, kind):
        events = map(json.loads, self.cli("events", "--json").stdout.splitlines())
        return [event for event in events if event["event"] == kind]

    def cause_of(self, message):
        """What the event says whose id is in the message that a client got."""
        wanted = re.search(r"\(id (\w+)\)", message)[1]
        return next(event["message"] for event in self.events("request_failed") if event["id"] == wanted)

    def snapshots(self):
        return self.ask("snapshot", "list")["snapshots"]

    def worker(self, name=None):
        return next(worker for worker in self.ask("status")["workers"] if name in (None, worker["name"]))

    def pids(self, role="active", state="ready", name=None):
        instances = self.worker(name)["instances"]
        return [each["pid"] for each in instances if (each["role"], each["state"]) == (role, state)]

    def wait(self, active=1, standby=0, parked=0, name=None, without=()):
        """Waits for that many instances, none of them among `without`. Returns the pid of the first active one."""

        def settled():
            worker = self.worker(name)
            assert worker["state"] != "failed", worker["failure"]
            found = [(each["role"], each["state"]) for each in worker["instances"] if each["pid"] not in without]
            wanted = [("active", "ready")] * active + [("standby", "ready")] * standby
            wanted += [("standby", "parked")] * parked
            same = sorted(found) == sorted(wanted) and len(found) == len(worker["instances"])
            return same and worker["instances"][0]["pid"]

        return wait_for(settled, f"{active} active, {standby} standby and {parked} parked instances")

    def kill_worker(self, number=signal.SIGKILL, name=None):
        """Signals the first active instance, and waits for its successor. Returns the record of the recovery."""
        pid = wait_for(lambda: self.pids(name=name), "an active instance")[0]
        now = datetime.now(timezone.utc).isoformat(timespec="milliseconds").removesuffix("+00:00")
        os.kill(pid, number)
        return self.recovery_from(pid, since=now)

    def recovery_from(self, pid, since=""):
        """`since` is a time as events give it. In a long test the kernel hands out a pid more than once."""

        def recorded():
            events = self.events("recovery")
            return next((event for event in events if event["replaces"] == pid and event["time"] >= since), None)

        return wait_for(recorded, f"the recovery from the death of {pid}")

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def descriptors(self):
        """A command may exit before the supervisor has closed its end of the connection, so this waits for that."""
        process = psutil.Process(self.pid)

        def only_the_listener():
            return sum(each.laddr.endswith("/control.sock") for each in process.net_connections("unix")) == 1

        wait_for(only_the_listener, "the control connections to be closed")
        return process.num_fds()

    def driver_helpers(self, name="stoker-driver"):
        """Reading every process of the host would take seconds beside busy threads."""
        helpers = []
        for pid in Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split():
            with contextlib.suppress(psutil.NoSuchProcess):
                if (child := psutil.Process(int(pid))).name() == name:
                    helpers.append(child)
        return helpers

    def states(self):
        return {worker["name"]: worker["state"] for worker in self.ask("status")["workers"]}

    def get(self, path="/"):
        response = self.http.get(path)
        assert response.status_code == 200, response.text
        return response.json()

    def cached_tokens(self, prompt, **parameters):
        return self.complete(prompt, max_tokens=2, **parameters)["usage"]["prompt_tokens_details"]["cached_tokens"]

    def complete(self, prompt, **parameters):
        response = self.http.post("/v1/completions", json={"prompt": prompt, "temperature": 0} | parameters)
        assert response.status_code == 200, response.text
        return response.json()

    def text(self, prompt="Once upon a time", **parameters):
        return self.complete(prompt, **({"max_tokens": 16, "ignore_eos": True} | parameters))["choices"][0]["text"]

    def kill(self):
        self.ended_on_purpose = True
        os.kill(self.pid, signal.SIGKILL)
        self.process.wait()

    def close(self):
        """Shuts down, and checks that this went well: a sanitizer's finding shows in the exit code."""
        self.http.close()
        if self.ended_on_purpose:
            return
        self.ended_on_purpose = True
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)
        try:
            assert self.process.wait(PATIENCE_S) == 0, self.log()
        finally:
            self.process.kill()
