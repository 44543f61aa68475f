"""Process trees, PyTorch and servers that nobody here wrote, each restored by CRIU after a kill."""

import ctypes
import json
import os
import statistics
import sys
from pathlib import Path

import pytest
import tomllib
from support.paths import BUILD, ROOT, SMOLLM
from support.ranks import ranks_of
from support.server import wait_for, write_config

EXAMPLES = ROOT / "examples"
FRANCE = {"prompt": "The capital of France is", "max_tokens": 4}


def example(start, tmp_path, name, **keys):
    """Runs an example's workers as its file has them, but on a free port and with the tests' Python."""
    workers = tomllib.loads((EXAMPLES / name).read_text())["workers"]
    workers = {name: worker | {"cwd": EXAMPLES} | keys for name, worker in workers.items()}
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(BUILD / "python")}
    return start("run", "-c", write_config(tmp_path / name, workers, drain_timeout="1s"), env=env)


def test_a_tree_on_uvicorn_uvloop_and_zeromq(program, tmp_path):
    command = [sys.executable, ROOT / "tests/supervisor/snapshot/tree_server.py", "${PORT}", tmp_path]
    server = program(command=command, ready="tcp", warmup=["/warm"], recovery=["snapshot"], replicas=2)
    server.wait(active=2)
    answer = server.http.get("/hello").text
    assert server.kill_worker()["route"] == "snapshot"
    assert server.kill_worker()["route"] == "snapshot"
    assert server.http.get("/hello").text == answer


@pytest.mark.slow
@pytest.mark.usefixtures("smollm")
@pytest.mark.parametrize("name", ["transformers.toml", "regions.toml"])
def test_the_transformers_examples(start, tmp_path, name):
    server = example(start, tmp_path, name, recovery=["snapshot"], standby=0, device="cpu")
    server.wait()
    assert "Paris" in (answer := server.text(**FRANCE))
    assert server.kill_worker()["route"] == "snapshot"
    assert server.text(**FRANCE) == answer
    assert [region["name"] for region in server.worker()["regions"]] == (["weights"] if name == "regions.toml" else [])


def tensor_parallel(start, tmp_path, **keys):
    server = example(start, tmp_path, "tensor_parallel.toml", **keys)
    server.wait(standby=keys.get("standby", 0))
    return server


def tensor_parallel_command():
    return tomllib.loads((EXAMPLES / "tensor_parallel.toml").read_text())["workers"]["parallel"]["command"]


def embedding(server, text="The capital of France is"):
    response = server.http.post("/embed", json={"text": text})
    assert response.status_code == 200, response.text
    return response.json()["embedding"]


def kill_rank(server, index):
    (pid,) = server.pids()
    ranks_of(pid)[index].kill()
    return server.recovery_from(pid)


@pytest.mark.slow
def test_the_tensor_parallel_example_on_gloo(start, tmp_path):
    command = tensor_parallel_command()
    command[command.index("--ranks") + 1] = "1"
    alone = tensor_parallel(start, tmp_path, device="cpu", command=command, recovery=["cold"])
    unsplit = embedding(alone)
    assert embedding(alone, "Another text") != unsplit
    for body in ["[", "[]", '{"text": 1}', json.dumps({"text": "x" * 65}), r'{"text": "\ud800"}']:
        assert alone.http.post("/embed", content=body).status_code == 400
    alone.close()

    first = tensor_parallel(start, tmp_path, device="cpu", standby=1)
    answer = embedding(first)
    assert answer == pytest.approx(unsplit, rel=1e-3, abs=1e-5)
    for rank in (0, 1):
        first.wait(standby=1)
        assert kill_rank(first, rank)["route"] == "standby" and embedding(first) == answer
    first.cli("park", "parallel")
    assert embedding(first) == answer and first.get("/timing")["all_reduce_ms"] > 0
    first.close()
    second = tensor_parallel(start, tmp_path, device="cpu")
    assert second.worker()["last_recovery"]["route"] == "snapshot"
    assert kill_rank(second, 1)["route"] == "snapshot" and embedding(second) == answer


@pytest.mark.gpu
@pytest.mark.whole_gpu
@pytest.mark.timeout(900)
def test_the_tensor_parallel_example_on_nccl(start, tmp_path):
    """`pytest -s` shows the times."""
    keys = {"recovery": ["snapshot"], "env": {"NCCL_DEBUG": "INFO"}}
    if pytest.importorskip("torch").cuda.device_count() < 2:
        version = ctypes.c_int()
        ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(version))
        if version.value < 23000:
            pytest.skip("two ranks on one GPU need NCCL 2.30; name its library in LD_PRELOAD")
        command = tensor_parallel_command()
        command.insert(1, Path(__file__).with_name("ranks_in_turns.py"))
        keys |= {"gpus": 1, "command": command, "env": keys["env"] | {"NCCL_MULTI_RANK_GPU_ENABLE": "0"}}

    def all_reduce_ms(server):
        return min(server.get("/timing")["all_reduce_ms"] for _ in range(3))

    cold = tensor_parallel(start, tmp_path, **keys | {"recovery": ["cold"]})
    answer, cold_ms = embedding(cold), all_reduce_ms(cold)
    assert "via P2P" in cold.cli("logs", "parallel", "-n", 5000).stdout
    cold.close()
    on_the_cpu = tensor_parallel(start, tmp_path, device="cpu", recovery=["cold"])
    assert answer == pytest.approx(embedding(on_the_cpu), abs=1e-3)
    on_the_cpu.close()

    first = tensor_parallel(start, tmp_path, **keys)
    assert first.snapshots() and first.worker()["snapshot"], first.log()
    times = []
    for kill in range(20):
        recovery = kill_rank(first, kill % 2)
        assert recovery["route"] == "snapshot" and embedding(first) == answer, first.log()
        times.append(recovery["ms"])
    print(f"recovery: median {statistics.median(times):.0f} ms, worst {max(times):.0f} ms")
    print(f"all-reduce: {cold_ms:.3f} ms after a cold start, {all_reduce_ms(first):.3f} ms after a restore")
    first.cli("park", "parallel")
    assert embedding(first) == answer and first.worker()["last_recovery"]["route"] == "parked"
    wait_for(lambda: first.snapshots()[0]["region_bytes"], "the baseline's file")
    first.close()
    second = tensor_parallel(start, tmp_path, **keys)
    assert second.worker()["last_recovery"]["route"] == "snapshot" and embedding(second) == answer


@pytest.mark.slow
def test_the_shared_kv_example(start, tmp_path):
    server = example(start, tmp_path, "shared_kv.toml", device="cpu")

    def position():
        lines = [line.split() for line in server.cli("logs", "consumer").stdout.splitlines()]
        seen = [(int(line[-3]), int(line[-1])) for line in lines if "holds" in line]
        assert all(where == value for where, value in seen)
        return seen[-1][0] if seen else 0

    for name in ("producer", "consumer"):
        server.wait(name=name)
    before = wait_for(position, "the consumer")
    for name in ("producer", "consumer"):
        assert server.kill_worker(name=name)["route"] == "snapshot"
    wait_for(lambda: position() > before + 10, "the producer to go on")


@pytest.mark.slow
@pytest.mark.usefixtures("smollm")
@pytest.mark.timeout(600)
def test_transformers_serve(program):
    serve = [Path(sys.executable).with_name("transformers"), "serve", SMOLLM, "--host", "127.0.0.1"]
    question = {"model": SMOLLM, "messages": [{"role": "user", "content": "What is the capital of France?"}]}
    question |= {"max_tokens": 8, "temperature": 0}
    env = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}  # OpenMP's threads spin, and crawl on a busy host
    server = program(command=[*serve, "--port", "${PORT}"], env=env, recovery=["snapshot"])
    wait_for(lambda: server.worker()["state"] != "starting", "its imports, which can take minutes", patience=500)

    def answer():
        return server.http.post("/v1/chat/completions", json=question).json()["choices"][0]["message"]["content"]

    assert "Paris" in (before := answer())
    assert server.kill_worker()["route"] == "snapshot"
    assert answer() == before
