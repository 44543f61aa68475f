import sys

from support.paths import ROOT

SERVER = ROOT / "tests/e2e/slab_server.py"


def slab_program(mib=30, *arguments, **keys):
    """The keys of a worker that runs slab_server.py."""
    command = [sys.executable, "-S", SERVER, "${PORT}", str(mib), *arguments]
    return {"command": command, "ready": "/health", "device": "cuda:0", "recovery": ["snapshot"]} | keys
