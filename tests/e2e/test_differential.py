"""Real servers go through the same seeded history twice: with cold starts alone, and with the default routes.

Each server answers with the version of its code and of its library, an inherited variable, and the notes that it loaded
at its start or has been given since. A request for /WORD adds a note, and saves the notes.
"""

import random
import re
import shutil
import sys
from pathlib import Path

import pytest
from support.paths import TEST_BIN
from support.server import wait_for, write_config

HERE = Path(__file__).parent
GUNICORN = [sys.executable, "-m", "gunicorn", "-k", "asgi", "-b", "127.0.0.1:${PORT}", "with_fastapi:app"]
SERVERS = {
    "static": (TEST_BIN / "static-notebook", ["./static-notebook"]),
    "node": (HERE / "notebooks/with_node.js", ["node", "with_node.js"]),
    "multiprocessing": (HERE / "notebooks/with_multiprocessing.py", [sys.executable, "with_multiprocessing.py"]),
    "fastapi": (HERE / "notebooks/with_fastapi.py", GUNICORN),
}
STEPS = ["edit", "upgrade", "write", "write", "kill", "kill", "restart", "new_supervisor", "new_setting"]


class Deployment:
    def __init__(self, start, folder, kind, **keys):
        source, command = SERVERS[kind]
        self.start, self.folder, self.app = start, folder, folder / "app"
        (self.app / "data").mkdir(parents=True)
        (self.app / "data/notes").touch()
        shutil.copy(HERE / "answering.py", self.app)
        self.code = Path(shutil.copy(source, self.app))
        self.install_library(0)
        # Python takes a file of the same size and second for the one that it has compiled.
        env = {"PYTHONPATH": "lib", "PYTHONDONTWRITEBYTECODE": "1"}
        keys |= {"command": command, "cwd": self.app, "env": env, "device": "cpu", "ready": "/"}
        self.config = write_config(folder / "stoker.toml", {"app": keys})
        self.uses_snapshots = "recovery" not in keys
        self.setting = "0"
        self.run_supervisor()

    def run_supervisor(self):
        self.server = self.start("run", "-c", self.config, state=self.folder / "state", env={"SETTING": self.setting})
        self.server.wait()
        self.writes = 0

    def install_library(self, number):
        """Into a new folder, to which a link is then turned."""
        release = self.folder / f"release-{number}"
        release.mkdir()
        (release / "library.py").write_text(f'VERSION = "{number}"')
        (release / "library.js").write_text(f'exports.VERSION = "{number}";')
        (release / "library.txt").write_text(str(number))
        (self.app / "next").symlink_to(release)
        (self.app / "next").replace(self.app / "lib")

    def changing_nothing(self, act):
        """A worker that has saved its state twice settles on cold starts; until then it must be restored."""
        restorable = self.uses_snapshots and self.writes < 2
        if restorable:
            wait_for(lambda: any(each["usable"] for each in self.server.snapshots()), "a snapshot")
            self.server.wait()
        act()
        recovery = self.server.worker()["last_recovery"]
        if restorable and recovery["route"] != "snapshot":  # a tiny program starts sooner than it is restored
            assert recovery["skipped"]["snapshot"].startswith("it has been slower")

    def edit(self, number):
        edited = shutil.copy(self.code, self.folder / "edited")
        edited.write_bytes(re.sub(rb"CODE-\d{4}", b"CODE-%04d" % number, self.code.read_bytes()))
        edited.replace(self.code)
        self.server.cli("restart", "app")

    def upgrade(self, number):
        self.install_library(number)
        self.server.cli("restart", "app")

    def write(self, number):
        self.server.get("/" + chr(ord("a") + number))
        self.writes += 1

    def kill(self, _number):
        self.changing_nothing(self.server.kill_worker)

    def restart(self, _number):
        self.changing_nothing(lambda: self.server.cli("restart", "app"))

    def new_supervisor(self, _number):
        self.changing_nothing(lambda: (self.server.close(), self.run_supervisor()))

    def new_setting(self, number):
        self.server.close()
        self.setting = str(number)
        self.run_supervisor()

    def history(self, steps):
        seen = []
        for number, step in enumerate(steps, 1):
            getattr(self, step)(number)
            seen.append((step, self.server.get(), (self.app / "data/notes").read_text()))
        self.server.close()
        return seen


@pytest.mark.parametrize(
    ("kind", "seed"),
    [("static", 0), *(pytest.param(kind, seed, marks=pytest.mark.slow) for seed, kind in enumerate(SERVERS, 1))],
)
def test_restores_give_what_cold_starts_give(start, tmp_path, kind, seed):
    steps = [*random.Random(seed).sample(STEPS, len(STEPS)), "kill"]
    cold = Deployment(start, tmp_path / "cold", kind, recovery=["cold"]).history(steps)
    assert Deployment(start, tmp_path / "default", kind).history(steps) == cold

    def last(step):
        return max(number for number, each in enumerate(steps, 1) if each == step)

    notes = "".join(chr(ord("a") + number) for number, step in enumerate(steps, 1) if step == "write")
    assert cold[-1][1:] == ([f"CODE-{last('edit'):04}", str(last("upgrade")), str(last("new_setting")), notes], notes)
