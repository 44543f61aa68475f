"""`stoker reload` applies what changed, and drops no request."""

import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.models import seeded_model
from support.server import wait_for, write_config
from support.streams import Stream, frozen_stream


@pytest.fixture
def chat():
    return {"model": seeded_model(), "device": "cpu", "threads": 1, "recovery": ["cold"]}


@pytest.fixture
def server(start, chat, tmp_path):
    server = start("run", "-c", write_config(tmp_path / "stoker.toml", {"chat": chat}))
    server.wait()
    return server


def test_only_what_changed_is_touched(server, chat, tmp_path):
    pid = server.wait()
    write_config(tmp_path / "stoker.toml", {"chat": chat, "second": chat})
    assert server.ask("reload") == {"added": ["second"], "removed": [], "changed": [], "unchanged": ["chat"]}
    assert server.text(model="second") == server.text(model="chat")

    write_config(tmp_path / "stoker.toml", {"chat": chat | {"replicas": 2}}, api_key="sesame")
    assert server.ask("reload") == {"added": [], "removed": ["second"], "changed": ["chat"], "unchanged": []}
    assert server.wait(active=2) == pid
    assert server.http.get("/v1/models").status_code == 401


def test_another_model_takes_over_while_the_old_one_finishes(server, chat, tmp_path):
    answer = server.text()
    stream = Stream(server, prompt="A", max_tokens=2000, ignore_eos=True)
    stream.wait_for_tokens(1)
    write_config(tmp_path / "stoker.toml", {"chat": chat | {"model": seeded_model("tiny-qwen2")}})
    assert server.ask("reload")["changed"] == ["chat"]
    assert len(stream.finish().token_ids) == 2000
    assert server.text() != answer


@pytest.mark.parametrize(("keys", "code"), [({"replicass": 2}, 2), ({"model": "./missing"}, 1)])
def test_a_bad_file_or_model_changes_nothing(server, chat, tmp_path, keys, code):
    pid, answer = server.wait(), server.text()
    write_config(tmp_path / "stoker.toml", {"chat": chat | keys})
    assert any(word in server.cli("reload", expect=code).stderr for word in ("replicass", "missing"))
    assert (server.wait(), server.text()) == (pid, answer)


def test_requests_that_a_crashing_worker_holds_go_to_the_one_that_replaces_it(program, little, tmp_path):
    server = program(recovery=["cold"], restart_backoff="1h")
    pid = server.wait()
    script = Path(little["command"][2])
    mended = shutil.copy(script, tmp_path / "mended.py")
    script.write_text("raise SystemExit(3)")
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: server.states() == {"app": "backoff"}, "the crash loop")
    with ThreadPoolExecutor() as pool:
        held = pool.submit(server.get)
        wait_for(lambda: server.worker()["requests"]["waiting"], "the request")
        write_config(tmp_path / "stoker.toml", {"app": little | {"command": [sys.executable, mended, "${PORT}"]}})
        server.cli("reload")
        assert held.result()["birth"] == server.get()["birth"]


@pytest.mark.parametrize("room_for_a_twin", [True, False])
def test_a_stream_outlives_its_replica_while_its_worker_is_being_replaced(engine, chat, tmp_path, room_for_a_twin):
    keys = chat | {"device": "cpu:0", "kv_cache": "8MiB"}
    settings = {"cpu_devices": "30MiB" if room_for_a_twin else "15MiB"}
    server = engine(settings=settings, **keys)
    pid = server.wait()
    stream = frozen_stream(server, pid, prompt="A", max_tokens=2000, ignore_eos=True)
    write_config(tmp_path / "stoker.toml", {"chat": keys | {"max_sequences": 7}}, **settings)
    with ThreadPoolExecutor() as pool:
        reloading = pool.submit(server.cli, "reload")
        wait_for(lambda: pid not in server.pids(), "the new worker to be the one that takes requests")
        os.kill(pid, signal.SIGKILL)
        assert len(stream.finish().token_ids) == 2000
        reloading.result()


def test_requests_that_a_failing_replacement_holds_go_back_to_the_old_settings(engine, chat, tmp_path):
    keys = chat | {"device": "cpu:0", "kv_cache": "8MiB"}
    server = engine(settings={"cpu_devices": "15MiB"}, **keys)
    pid, answer = server.wait(), server.text()
    # The replacement cannot begin before this stream has ended.
    stream = frozen_stream(server, pid, prompt="A", max_tokens=2000, ignore_eos=True)
    write_config(tmp_path / "stoker.toml", {"chat": keys | {"kv_cache": "20MiB"}}, cpu_devices="15MiB")
    with ThreadPoolExecutor() as pool:
        reloading = pool.submit(server.cli, "reload", expect=1)
        wait_for(lambda: pid not in server.pids(), "the new worker to be the one that takes requests")
        held = pool.submit(server.text)
        wait_for(lambda: server.worker()["requests"]["waiting"] or held.done(), "the request")
        os.kill(pid, signal.SIGCONT)
        assert "keeps its old settings" in reloading.result().stderr
        assert held.result() == answer and stream.finish()


def test_a_changed_listener_is_refused(server, chat, tmp_path):
    write_config(tmp_path / "stoker.toml", {"chat": chat, "second": chat}, listen="127.0.0.1:9")
    assert "takes a new supervisor" in server.cli("reload", expect=2).stderr
    assert list(server.states()) == ["chat"]


def test_a_new_limit_holds_at_once(server, chat, tmp_path):
    request = {"prompt": "A" * 2000, "max_tokens": 1}
    assert server.http.post("/v1/completions", json=request).status_code == 200
    write_config(tmp_path / "stoker.toml", {"chat": chat}, limits={"max_body": "1KiB"})
    server.cli("reload")
    response = server.http.post("/v1/completions", json=request)
    assert response.status_code == 413 and "max_body" in response.json()["error"]["message"]


@pytest.mark.parametrize("command", [["restart", "app"], ["reload"]])
@pytest.mark.parametrize("recovery", ["snapshot", "cold"])
def test_a_program_that_fills_its_gpu_is_replaced_while_requests_wait(
    on_fake_gpus, fake_host, gpu_program, tmp_path, recovery, command
):
    server = on_fake_gpus({"app": gpu_program(500, recovery=[recovery])})
    old = server.wait()
    write_config(tmp_path / "stoker.toml", {"app": gpu_program(501, recovery=[recovery])})
    with ThreadPoolExecutor() as pool:
        replacing = pool.submit(server.cli, *command)
        while not replacing.done():
            server.get()
        replacing.result()
    assert server.wait() != old and server.worker()["deaths"] == 0
    assert fake_host.used_mib() < 520
