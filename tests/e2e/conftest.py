import shutil
import sys
from pathlib import Path

import pytest
from support.driver import FakeHost
from support.faults import Fuses
from support.models import seeded_model
from support.server import wait_for, write_config
from support.stand_in import PYTHON_PATH


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def model_copy(tmp_path):
    """A tiny model that the test may change."""
    return shutil.copytree(seeded_model(), tmp_path / "model")


@pytest.fixture
def engine(start, tmp_path):
    """Starts a supervisor with one built-in worker, `chat`, that has these keys."""

    def engine(device="cpu", settings=None, options=None, **keys):
        defaults = {"model": seeded_model("tiny-llama" if device == "cpu" else "smollm2-135m"), "device": device}
        defaults |= {"threads": 1} if device == "cpu" else {"kv_cache": "2GiB"}
        config = write_config(tmp_path / "stoker.toml", {"chat": defaults | keys}, **(settings or {}))
        return start("run", "-c", config, **(options or {}))

    return engine


@pytest.fixture
def little(tmp_path):
    """The keys of a worker that runs a copy of little_server.py in the test's folder."""
    script = shutil.copy(Path(__file__).with_name("little_server.py"), tmp_path)
    keys = {"command": [sys.executable, "-S", script, "${PORT}"], "ready": "/health", "device": "cpu"}
    return keys | {"ignore_files": ["mood", "sick-*"]}  # these stand for changes that Stoker cannot see


@pytest.fixture
def program(start, little, tmp_path):
    """Starts a supervisor with one command worker, `app`, that has these keys."""

    def program(settings=None, options=None, **keys):
        config = write_config(tmp_path / "stoker.toml", {"app": little | keys}, **(settings or {}))
        return start("run", "-c", config, **(options or {}))

    return program


@pytest.fixture
def mirror(tmp_path):
    """Gives the keys of a worker that runs mirror_server.py under that name."""

    def mirror(name="app", **keys):
        command = [sys.executable, "-S", Path(__file__).with_name("mirror_server.py"), name]
        return {"command": command, "cwd": tmp_path, "device": "cpu", "recovery": ["cold"]} | keys

    return mirror


@pytest.fixture
def tiny_engine():
    """The keys of a built-in worker that starts quickly."""
    return {"model": seeded_model(), "device": "cpu", "threads": 1, "recovery": ["cold"]}


@pytest.fixture
def serving(start, tmp_path):
    """Starts a supervisor with these workers and settings, and waits until it is ready."""

    def serving(workers, options=None, **settings):
        server = start("run", "-c", write_config(tmp_path / "stoker.toml", workers, **settings), **(options or {}))
        wait_for(lambda: server.http.get("/health").status_code == 200, "the workers")
        return server

    return serving


@pytest.fixture
def fuses(tmp_path):
    return Fuses(tmp_path / "fuses")


@pytest.fixture
def gpu_program():
    """The keys of a worker that runs gpu_server.py.

    With regions, the driver's checkpoint carries its slab. The fake driver cannot take a slab off the card, so a test
    that counts such a program's memory after a checkpoint sets `slabs=False`.
    """

    def gpu_program(private_mib=8, region_mib=None, **keys):
        sizes = [str(mib) for mib in (private_mib, region_mib) if mib]
        command = [sys.executable, "-S", Path(__file__).with_name("gpu_server.py"), "${PORT}", *sizes]
        return {
            "command": command,
            "ready": "/health",
            "device": "cuda:0",
            "env": {"PYTHONPATH": PYTHON_PATH},
            "ignore_env": ["FAKE_CUDA_*"],
            "ignore_files": ["faults"],
        } | keys

    return gpu_program


@pytest.fixture
def fake_host(tmp_path):
    return FakeHost(tmp_path / "faults")


@pytest.fixture
def on_fake_gpus(start, fake_host, tmp_path):
    """Starts a supervisor with these workers on `fake_host`."""

    def on_fake_gpus(workers, gpus=1, settings=None, **variables):
        fake_host.env |= {"FAKE_CUDA_GPUS": str(gpus)} | variables
        config = write_config(tmp_path / "stoker.toml", workers, **(settings or {}))
        return start("run", "-c", config, env=fake_host.env, wrapper=fake_host.wrapper)

    return on_fake_gpus
