"""Unmodified programs on the usual frameworks get slabs by default, and come back as they were."""

import sys
from pathlib import Path

import pytest
from support.server import write_config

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
