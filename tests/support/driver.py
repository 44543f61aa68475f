"""The supervisor's Driver, and the fake NVIDIA driver that tests/support/fake_cuda/fake_cuda.h describes."""

import itertools
import os
import subprocess

import psutil

from support.paths import BUILD, TEST_BIN


def fake_cuda_environment(generation="current"):
    return {"LD_LIBRARY_PATH": str(BUILD / "tests/fake_cuda" / generation)}


class DriverError(Exception):
    pass


class DriverShell:
    """A process that holds one Driver. See tests/supervisor/driver/driver_shell.cpp for the calls."""

    def __init__(self, env):
        self.process = subprocess.Popen(
            [TEST_BIN / "driver-shell"], env=os.environ | env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self._tags = map(str, itertools.count())
        self._answers = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate()

    def begin(self, *words):
        tag = next(self._tags)
        print(tag, *words, file=self.process.stdin, flush=True)
        return tag

    def cancel(self, tag):
        print(tag, "cancel", file=self.process.stdin, flush=True)

    def finish(self, tag):
        while tag not in self._answers:
            answered, outcome, text = self.process.stdout.readline().rstrip("\n").split(" ", 2)
            self._answers[answered] = outcome, text
        outcome, text = self._answers.pop(tag)
        if outcome != "ok":
            raise DriverError(text)
        return text

    def call(self, *words):
        return self.finish(self.begin(*words))

    def on(self, verb, *processes, timeout_ms=60_000):
        return self.call(verb, timeout_ms, *(process.pid for process in processes))

    def helpers(self):
        return psutil.Process(self.process.pid).children()


class FakeHost:
    """The fake GPUs that the processes with `env` share."""

    IDLE_MIB = 768

    def __init__(self, faults):
        faults.mkdir()
        (faults / "proc").mkdir()
        self.faults = faults
        self.wrapper = ["unshare", "--mount", "sh", "-c", 'mount --bind /proc "$0" && exec "$@"', faults / "proc"]
        self.env = fake_cuda_environment() | {"FAKE_CUDA_FAULTS": str(faults)}

    def uuid(self, index):
        host = int(self.env.get("FAKE_CUDA_HOST", 14))
        return f"GPU-face0203-0405-0607-0809-0a0b0c0d{host:02x}{index:02x}"

    def used_mib(self, index=0):
        return self.used_mib_of([index])[0]

    def used_mib_of(self, indexes):
        with DriverShell(self.env) as driver:
            return [self.IDLE_MIB - (int(driver.call("free", self.uuid(index))) >> 20) for index in indexes]

    def take(self, *mib):
        """Other programs have that much of each GPU from now on."""
        (self.faults / "taken.new").write_text(" ".join(map(str, mib)))
        (self.faults / "taken.new").rename(self.faults / "taken")
