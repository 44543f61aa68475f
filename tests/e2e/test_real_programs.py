"""Process trees, PyTorch and servers that nobody here wrote, each restored by CRIU after a kill."""

import os
import sys
from pathlib import Path

import pytest
import tomllib
from support.paths import BUILD, ROOT, SMOLLM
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


@pytest.mark.slow
def test_the_shared_kv_example(start, tmp_path):
    server = example(start, tmp_path, "shared_kv.toml", device="cpu")

    def position():
        lines = [line.split() for line in server.cli("logs", "consumer", expect=None).stdout.splitlines()]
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
