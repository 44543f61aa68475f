"""A small Python server, for the tests that a restored program behaves as a freshly started one would."""

import shutil
import sys
import textwrap
from pathlib import Path

import pytest


@pytest.fixture
def folder(tmp_path):
    """Where the program runs."""
    for name in ("app/data", "app/tmp"):
        (tmp_path / name).mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "answering.py", tmp_path / "app")
    return tmp_path / "app"


@pytest.fixture
def app(program, folder):
    """Starts a worker that runs this code, which defines answer(word)."""

    def app(code, inherited=None, **keys):
        imports = "import os, sys\nfrom pathlib import Path\nfrom answering import serve\n"
        (folder / "main.py").write_text(f"{imports}{textwrap.dedent(code)}\nserve(answer)\n")
        env = {"TMPDIR": folder / "tmp", "XDG_CACHE_HOME": folder.with_name("cache")}
        keys = {"command": [sys.executable, "main.py"], "cwd": folder, "ready": "tcp", "env": env} | keys
        # By default the fastest route is taken, which for so small a program may be a cold start.
        keys.setdefault("recovery", ["standby", "snapshot"] if "standby" in keys else ["snapshot"])
        server = program(options={"env": inherited or {}}, **keys)
        server.wait(**{"active": keys.get("replicas", 1), "standby": keys.get("standby", 0)})
        return server

    return app
