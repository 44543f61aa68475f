"""Model folders with seeded weights, as tools/make-model writes them.

STOKER_TEST_MODELS names a folder in which they are kept from one run to the next.
"""

import atexit
import fcntl
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support.paths import HAS_GPU, LIBEXEC, ROOT


def make_model(shape, folder, *options):
    subprocess.run([sys.executable, ROOT / "tools/make-model", shape, folder, *options], check=True)
    return Path(folder)


@functools.cache
def models_folder():
    if kept := os.environ.get("STOKER_TEST_MODELS"):
        return Path(kept).resolve()
    # The large shapes run only on a GPU, and a disk takes minutes to write them.
    folder = tempfile.mkdtemp(prefix="stoker-models-", dir="/dev/shm" if HAS_GPU else None)
    atexit.register(shutil.rmtree, folder)
    return Path(folder)


def seeded_model(shape="tiny-llama"):
    """The folder of that shape, written once for all tests. Copy it before changing it."""
    folder = models_folder() / shape
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f"{shape}.lock").open("w") as lock:  # tests in other processes may want it too
        fcntl.flock(lock, fcntl.LOCK_EX)
        return folder if folder.exists() else make_model(shape, folder)


def stoker_model(model, base=".", **options):
    """What the program stoker-model says of a model: its description, or its error."""
    result = subprocess.run([LIBEXEC / "stoker-model", model, base], stdout=subprocess.PIPE, check=False, **options)
    report = json.loads(result.stdout)
    assert result.returncode == ("error" in report)
    return report
