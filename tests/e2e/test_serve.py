"""`stoker serve` and the commands that operate it."""

import json
import os
import signal
import socket
import stat

import pytest
from support.gpu import used_gpu_mib
from support.models import seeded_model
from support.paths import SMOLLM
from support.server import is_running, stoker, wait_for
from support.streams import Stream

LONG = {"prompt": "A", "max_tokens": 1500, "ignore_eos": True, "temperature": 0}


def chat(server, question, **parameters):
    request = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 16} | parameters
    response = server.http.post("/v1/chat/completions", json=request)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


@pytest.mark.usefixtures("smollm")
def test_a_real_model_gives_the_same_answer_from_its_snapshot(start):
    server = start("serve", SMOLLM, "--recovery", "snapshot", "--port", 0, "--device", "cpu")
    answer = chat(server, "What is the capital of France?", model=SMOLLM)
    assert "Paris" in answer

    first = server.wait()
    os.kill(first, signal.SIGKILL)
    assert chat(server, "What is the capital of France?") == answer
    worker = server.worker()
    assert worker["instances"][0]["pid"] != first
    assert worker["last_recovery"]["route"] == "snapshot"
    assert sum(worker["last_recovery"]["phases"].values()) == pytest.approx(worker["last_recovery"]["ms"], abs=0.1)
    weights = next(region for region in worker["regions"] if region["name"] == "weights")
    assert server.snapshots()[0]["bytes"] < weights["bytes"] / 4


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_the_gpu_is_the_default_and_stop_frees_it(start):
    idle = used_gpu_mib()
    server = start("serve", seeded_model("smollm2-135m"), "--recovery", "snapshot", "--port", 0, "--name", "chat")
    answer = chat(server, "Hello")
    assert server.worker()["instances"][0]["device"] == "cuda:0"
    assert server.kill_worker()["route"] == "snapshot"
    assert chat(server, "Hello") == answer
    assert used_gpu_mib() > idle + 1000
    server.cli("stop", "chat")
    wait_for(lambda: used_gpu_mib() < idle + 50, "the GPU's memory", patience=10)


def test_health_models_and_unknown_paths(engine):
    server = engine()
    server.wait()
    assert server.http.get("/health").json() == {"status": "ok", "workers": {"chat": "ready"}}
    assert [model["id"] for model in server.http.get("/v1/models").json()["data"]] == ["chat"]
    assert server.http.get("/v1/models/chat").json()["object"] == "model"
    assert server.http.get("/v1/models/other").status_code == 404
    assert server.http.get("/v1/completions").status_code == 405
    assert server.http.post("/v1/embeddings", json={}).json()["error"]["code"] == "not_found"


def test_a_malformed_request_harms_no_other(engine):
    server = engine()
    bystander = Stream(server, **LONG)
    pid = server.wait()
    for body, status in [
        (b"{", 400),
        (b"[]", 400),
        (b"[" * 100_000, 400),
        (b'{"prompt": "\xff"}', 400),
        (b'{"prompt": "a", "model": 3}', 400),
        (b'{"prompt": "a", "model": "other"}', 404),
        (b'{"prompt": [99999999]}', 400),
        (b'{"prompt": "a", "max_tokens": 99999999}', 400),
    ]:
        response = server.http.post("/v1/completions", content=body)
        assert response.status_code == status, body
        assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    assert len(bystander.finish().token_ids) == LONG["max_tokens"]
    assert server.wait() == pid


def test_a_client_that_hangs_up_frees_its_pages(engine):
    server = engine()
    with server.http.stream("POST", "/v1/completions", json=LONG | {"stream": True, "max_tokens": 16000}) as response:
        next(response.iter_lines())
    wait_for(lambda: server.worker()["kv"]["in_use"] == 0, "the pages")
    assert server.worker()["tokens"]["generated"] < 16000


def test_an_api_key_guards_all_but_health(engine):
    server = engine(settings={"api_key": "sesame"})
    server.wait()
    assert server.http.get("/health").status_code == 200
    for header in [{}, {"Authorization": "Bearer sesam"}, {"Authorization": "Bearer sesamesesame"}]:
        assert server.http.get("/v1/models", headers=header).status_code == 401
    assert server.http.get("/v1/models", headers={"Authorization": "Bearer sesame"}).status_code == 200


def test_a_full_queue_is_refused_at_once(engine):
    server = engine(settings={"limits": {"max_queue": 1}})
    os.kill(pid := server.wait(), signal.SIGSTOP)
    stream = Stream(server, prompt="A", max_tokens=4)
    wait_for(lambda: server.worker()["requests"]["waiting"] == 1, "the first request")
    response = server.http.post("/v1/completions", json={"prompt": "B"})
    assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    os.kill(pid, signal.SIGCONT)
    stream.finish()


def test_stop_drains_and_start_comes_back(engine):
    server = engine()
    answer = server.text()
    descriptors = server.descriptors()
    stream = Stream(server, **LONG)
    stream.wait_for_tokens(1)
    pid = server.wait()

    stopped = server.ask("stop", "chat")
    assert (stopped["state"], stopped["instances"], stopped["regions"]) == ("stopped", [], [])
    assert len(stream.finish().token_ids) == LONG["max_tokens"]
    assert not is_running(pid)
    assert server.descriptors() < descriptors
    assert server.http.get("/health").status_code == 503
    refused = server.http.post("/v1/completions", json={"prompt": "A"})
    assert refused.status_code == 503 and refused.json()["error"]["message"].startswith("the worker chat is stopped")

    assert server.ask("start", "chat")["last_recovery"]["route"] == "snapshot"
    assert server.text() == answer


def test_shutdown_finishes_streams_and_leaves_nothing(engine):
    server = engine(standby=1)
    server.wait(standby=1)
    stream = Stream(server, **LONG)
    stream.wait_for_tokens(1)
    processes = server.descendants()
    server.cli("shutdown")
    assert server.process.wait(5) == 0
    assert len(stream.finish().token_ids) == LONG["max_tokens"]
    wait_for(lambda: not any(is_running(process.pid) for process in processes), "the processes to end")
    assert "no supervisor is running" in server.cli("status", expect=1).stderr


def test_the_state_folder_is_private_and_has_one_supervisor(engine, tmp_path):
    server = engine(options={"state": tmp_path / ("long name é " * 12)})
    server.wait()
    assert stat.S_IMODE(server.state.stat().st_mode) == 0o700
    assert stat.S_IMODE((server.state / "control.sock").stat().st_mode) == 0o600
    assert "another supervisor" in server.cli("serve", seeded_model(), "--port", 0, expect=1).stderr
    assert "chat: ready on cpu" in server.cli("status").stdout


def test_logs_and_events_outlive_the_supervisor(engine):
    server = engine(recovery=["cold"])
    pid = server.wait()
    server.kill_worker()
    wait_for(lambda: server.events("death"), "the record")
    server.close()
    assert "of weights" in server.cli("logs", "chat").stdout
    assert len(server.cli("logs", "chat", "-n", 1).stdout.splitlines()) == 1
    assert f"chat: pid {pid} was killed by SIGKILL" in server.cli("events").stdout
    assert 'did you mean "chat"' in server.cli("logs", "chta", expect=2).stderr


def truncate_weights(model):
    weights = next(model.glob("*.safetensors"))
    os.truncate(weights, weights.stat().st_size - 1000)


def edit_json(name, **changes):
    def edit(model):
        (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | changes))

    return edit


@pytest.mark.parametrize(
    ("damage", "flags", "words"),
    [
        (truncate_weights, [], ".safetensors"),
        (edit_json("config.json", model_type="mamba", architectures=["MambaForCausalLM"]), [], "amba"),
        (edit_json("tokenizer.json", model={"type": "WordPiece", "vocab": {}}), [], "WordPiece"),
        (None, ["--kv-cache", "900TB"], "memory"),
        (None, ["--kv-cache", "1KB"], "kv_cache"),
        (None, ["--max-context", "99999"], "max_context"),
        (None, ["--device", "cuda:99"], "cuda:99"),
    ],
)
def test_a_model_that_cannot_run_gives_one_clear_line(model_copy, tmp_path, damage, flags, words):
    if damage:
        damage(model_copy)
    result = stoker("serve", model_copy, "--port", 0, "--state-dir", tmp_path / "state", *flags, expect=1)
    complaints = [line for line in result.stderr.splitlines() if "listening on" not in line and "loaded" not in line]
    assert len(complaints) == 1 and complaints[0].startswith("stoker: ") and words in complaints[0], result.stderr


def test_a_port_in_use_gives_one_clear_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        result = stoker("serve", seeded_model(), "--port", port, "--state-dir", tmp_path, expect=1)
    assert len(result.stderr.splitlines()) == 1 and str(port) in result.stderr and "in use" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["stauts"], 'did you mean "status"'),
        (["serve"], "give a model"),
        (["serve", "m", "--", "true"], "not both"),
        (["serve", "m", "--recovery", "snapshto"], "snapshot"),
        (["serve", "m", "--port", "70000"], "--port"),
        (["stop"], "NAME"),
        (["run", "-c", "missing.toml"], "missing.toml"),
    ],
)
def test_bad_usage_exits_with_2(arguments, words, tmp_path):
    assert words in stoker(*arguments, expect=2, cwd=tmp_path).stderr


def test_a_wrong_config_names_the_line_and_the_near_key(tmp_path):
    (tmp_path / "stoker.toml").write_text('[workers.chat]\nmodel = "m"\nstandyb = 1\n')
    message = stoker("run", expect=2, cwd=tmp_path).stderr
    assert "stoker.toml:3" in message and "standyb" in message and 'did you mean "standby"' in message
