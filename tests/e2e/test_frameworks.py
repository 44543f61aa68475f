"""Unmodified programs on the usual frameworks get slabs by default, and come back as they were."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from support.models import seeded_model
from support.server import wait_for, write_config

pytestmark = pytest.mark.gpu
SERVER = Path(__file__).with_name("framework_server.py")
TORCH_ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"


@pytest.fixture
def serve(start, tmp_path):
    def serve(*arguments, **keys):
        command = [sys.executable, SERVER, "${PORT}", *arguments]
        worker = {"command": command, "ready": "/", "device": "cuda:0", "retry_safe": True} | keys
        return start("run", "-c", write_config(tmp_path / "stoker.toml", {"app": worker}))

    return serve


@pytest.mark.parametrize(
    ("arguments", "env", "in_slabs"),
    [
        pytest.param(["torch"], {}, True, id="torch"),
        pytest.param(["torch", "busy"], {}, True, id="busy"),
        pytest.param(["torch"], {TORCH_ALLOCATOR: "expandable_segments:True"}, False, id="expandable"),
        pytest.param(["torch"], {TORCH_ALLOCATOR: "backend:cudaMallocAsync"}, False, id="async"),
        pytest.param(["jax"], {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.05"}, True, id="jax"),
        pytest.param(["cupy"], {}, True, id="cupy"),
    ],
)
def test_a_standby_and_the_snapshot_give_the_first_answer_again(serve, arguments, env, in_slabs):
    server = serve(*arguments, env=env, recovery=["standby", "snapshot"])
    first = server.get()
    assert (first["product"], first["busy"]) == (3 * 8192, "busy" in arguments)
    for _ in range(2):
        server.wait(standby=1)
        assert server.get("/write")["product"] == 2 * first["product"]
        recovery = server.kill_worker()
        assert (recovery["route"], bool(recovery.get("repaired_bytes"))) == ("standby", in_slabs)
        assert server.get() == first


def test_a_program_that_shares_its_memory_with_a_child_runs_without_slabs(serve):
    server = serve("torch", "shared", recovery=["cold"])
    assert server.get()["product"] == 3 * 8192
    assert "cudaIpcGetMemHandle" in server.events("slabs_given_up")[0]["message"]


@pytest.mark.skipif(not shutil.which("vllm"), reason="no vLLM")
@pytest.mark.timeout(600)
def test_weights_of_vllm_that_were_overwritten_are_repaired(start, tmp_path):
    command = ["vllm", "serve", seeded_model("llama-3.2-1b"), "--enforce-eager", "--max-model-len", "256"]
    command += ["--kv-cache-memory-bytes", "1G", "--gpu-memory-utilization", "0.05"]
    command += ["--worker-extension-cls", "engine_faults.Damage"]
    path = os.pathsep.join(filter(None, [str(SERVER.parent), os.environ.get("PYTHONPATH")]))
    keys = {"command": command, "standby": 1, "env": {"PYTHONPATH": path, "VLLM_SERVER_DEV_MODE": "1"}}
    server = start("run", "-c", write_config(tmp_path / "stoker.toml", {"vllm": keys}))
    wait_for(lambda: server.worker()["state"] != "starting", "vLLM", patience=400)
    right = server.text()
    server.wait(standby=1)
    (overwritten,) = server.http.post("/collective_rpc", json={"method": "overwrite_weights"}).json()["results"]
    assert server.text() != right
    recovery = server.kill_worker()
    assert recovery["route"] == "standby" and recovery["repaired_bytes"] >= int(overwritten) > 1 << 30
    assert server.text() == right
