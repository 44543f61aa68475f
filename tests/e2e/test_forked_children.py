"""Programs whose children have the GPU open, although the driver does not checkpoint them."""

import json
import sys
from pathlib import Path

import psutil
import pytest

FORKING = [sys.executable, "-S", Path(__file__).with_name("forking_server.py"), "${PORT}"]
KEYS = {"ready": "/health", "device": "cuda:0", "recovery": ["snapshot"]}


@pytest.fixture
def gpu_file(tmp_path):
    (tmp_path / "dev").mkdir()
    (path := tmp_path / "dev/nvidiactl").write_bytes(bytes(8192))
    return path


def check_children_come_back(server):
    server.wait()
    assert server.kill_worker()["route"] == "snapshot"
    assert server.http.get("/").json() == {"children": ["!", "!"], "threads": "1"}
    children = psutil.Process(server.worker()["instances"][0]["pid"]).children()
    assert len(children) == 2
    for child in children:
        files = [str(link.readlink()) for link in Path(f"/proc/{child.pid}/fd").iterdir()]
        assert not [name for name in files + [each.path for each in child.memory_maps()] if "/dev/nvidia" in name]


def test_forked_children_lose_the_gpu_and_go_on(on_fake_gpus, gpu_file):
    check_children_come_back(on_fake_gpus({"app": KEYS | {"command": [*FORKING, gpu_file]}}))


@pytest.mark.gpu
def test_forked_children_on_a_real_gpu(program):
    check_children_come_back(program(command=FORKING, **KEYS))


@pytest.mark.parametrize(
    ("name", "is_gpu"),
    [("nvidia0", True), ("nvidia-uvm", True), ("nvidia-caps/nvidia-cap2", True), ("nvidia/libdemo.so.1", False)],
)
def test_a_process_that_has_the_gpu_open_for_itself_is_named(on_fake_gpus, tmp_path, name, is_gpu):
    (file := tmp_path / "dev" / name).parent.mkdir(parents=True)
    file.touch()
    server = on_fake_gpus({"app": KEYS | {"command": ["sh", "-c", 'sleep 600 <"$0" & exec "$@"', file, *FORKING]}})
    server.wait()
    assert ("(sleep) has the GPU open, and was not checkpointed" in server.log()) == is_gpu
    assert bool(server.worker()["snapshot"]) != is_gpu
    assert server.http.get("/").json()["children"] == ["!", "!"]


def test_a_process_whose_cuda_begins_during_the_checkpoint_is_checkpointed_too(on_fake_gpus, fake_host):
    hang = fake_host.faults / "cuCheckpointProcessCheckpoint"
    hang.write_text("hang")
    late = f"""
import ctypes, os, signal, time
while not os.path.exists("{hang}.reached"):
    time.sleep(0.01)
assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
os.remove("{hang}")
signal.pause()
"""
    server = on_fake_gpus({"app": KEYS | {"command": ["sh", "-c", '"$1" -Sc "$0" & exec "$@"', late, *FORKING]}})
    server.wait()
    manifest = json.loads(server.cli("snapshot", "inspect", server.worker()["snapshot"], "--json").stdout)
    assert sum(process["uses_gpu"] for process in manifest["processes"]) == 2


@pytest.mark.parametrize(
    ("keys", "threads"), [({"env": {"TORCHINDUCTOR_COMPILE_THREADS": "4"}}, "4"), ({"recovery": ["cold"]}, None)]
)
def test_pytorch_keeps_its_compile_workers_if_asked_to_or_never_checkpointed(on_fake_gpus, keys, threads):
    server = on_fake_gpus({"app": KEYS | {"command": FORKING} | keys})
    server.wait()
    assert server.http.get("/").json()["threads"] == threads
