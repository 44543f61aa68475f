"""Workers that run any program."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.models import seeded_model
from support.server import stoker, wait_for, write_config

SPARES = {"standby": {"standby": 1}, "parked": {"parked": 1}, "snapshot": {}, "cold": {}}


def get(server, path="/who"):
    response = server.http.get(path)
    assert response.status_code == 200, response.text
    return response.json()


def test_serve_needs_no_config_and_arguments_stay_text(start, little):
    odd = ["$(touch x); a b", "--port", ""]
    server = start("serve", "--port", 0, "--device", "cpu", "--ready", "/health", "--", *little["command"], *odd)
    before = get(server)
    assert before["argv"] == odd
    server.kill_worker()
    assert get(server)["argv"] == odd


@pytest.mark.parametrize("route", SPARES)
def test_each_route_brings_the_program_back(program, route):
    server = program(recovery=list(dict.fromkeys([route, "snapshot"])), warmup=[{"path": "/warm"}])
    birth = get(server)["birth"]
    for _ in range(2):
        server.wait(**SPARES[route])
        assert server.kill_worker()["route"] == route
        after = get(server)
        assert after["calls"] == ["/warm", "/who"]
        assert (after["birth"] == birth) == (route != "cold")


@pytest.mark.parametrize("ready", ["tcp", "notify", {"log": "for business"}])
def test_each_kind_of_readiness(program, ready):
    server = program(ready=ready, recovery=["snapshot"])
    birth = get(server)["birth"]
    server.kill_worker()
    assert get(server)["birth"] == birth


def test_hooks_run_around_a_snapshot(program, tmp_path):
    touch = {"command": ["touch", "restored on ${PORT}"]}
    server = program(before_snapshot=[{"path": "/sleep"}], after_restore=[{"path": "/wake"}, touch])
    assert get(server)["calls"] == ["/sleep", "/wake", "/who"]
    assert len(list(tmp_path.glob("restored on 2*"))) == 1


@pytest.mark.parametrize("retry_safe", [False, True])
def test_a_request_that_may_have_been_acted_on_is_sent_again_only_if_that_is_safe(program, tmp_path, retry_safe):
    server = program(retry_safe=retry_safe)
    pid = server.wait()
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(server.http.post, "/hang", content="my body")
        wait_for(lambda: "hanging" in server.cli("logs", "app").stdout, "the request to arrive")
        (tmp_path / "go-on").touch()
        os.kill(pid, signal.SIGKILL)
        response = asking.result()
    assert response.status_code == (200 if retry_safe else 502)
    assert not retry_safe or response.json()["body"] == "my body"


def test_a_request_sent_right_after_a_kill_is_answered(program):
    server = program(standby=1, restart_limit=100)
    for _ in range(10):
        get(server)
        os.kill(server.wait(standby=1), signal.SIGKILL)
        assert server.http.post("/order", content="once").json()["calls"] == ["/order"]


def test_only_public_paths_reach_the_program(program):
    server = program(public_paths=["/v1"], before_snapshot=[{"path": "/sleep"}])
    for path in ["/sleep", "/v1x", "/v1/%2e%2e/sleep"]:
        assert server.http.post(path).status_code in (403, 404)
    assert get(server, "/v1/models")["calls"] == ["/sleep", "/v1/models"]


def test_a_failing_liveness_probe_replaces_the_instance(program, tmp_path):
    server = program(liveness="/health", liveness_interval="200ms", recovery=["cold"])
    pid = server.wait()
    (tmp_path / f"sick-{get(server)['birth']}").touch()
    server.recovery_from(pid)
    assert "liveness" in wait_for(lambda: server.events("death"), "the record")[0]["cause"]


def test_stop_sends_the_stop_signal(program):
    server = program()
    server.wait()
    server.cli("stop", "app")
    assert "goodbye" in server.cli("logs", "app").stdout
    assert not server.events("death")


@pytest.mark.parametrize("name", ["little_server.py", "prompts.txt"])
def test_edited_files_never_come_back_stale(program, tmp_path, name):
    (tmp_path / "prompts.txt").touch()
    server = program(depends_on_files=["prompts.txt"], recovery=["snapshot"])
    birth = get(server)["birth"]
    with (tmp_path / name).open("a") as file:
        file.write("# edited\n")
    assert name in server.kill_worker()["skipped"]["snapshot"]
    assert get(server)["birth"] != birth


def test_a_canary_that_fails_by_two_routes_drops_the_regions(program, tmp_path):
    server = program(canary={"path": "/canary", "pointer": "/mood"}, recovery=["snapshot"])
    server.wait()
    (tmp_path / "mood").write_text("changed")
    assert server.kill_worker()["route"] == "cold"
    assert len(server.events("set_aside")) == len(server.events("regions_dropped")) == 1


def test_a_canary_that_never_repeats_is_refused(program):
    server = program(canary={"path": "/canary"})
    assert "pointer" in wait_for(lambda: server.worker()["state"] == "failed" and server.worker(), "failure")["failure"]


def test_secrets_in_env_are_not_shown(program):
    server = program(env={"GREETING": "s3cret"})
    assert get(server)["greeting"] == "s3cret"
    (snapshot,) = server.snapshots()
    for command in (["status"], ["events"], ["snapshot", "inspect", snapshot["id"]]):
        assert "s3cret" not in server.cli(*command).stdout + server.cli(*command, "--json").stdout


def test_a_request_goes_by_path_prefix_or_by_model(start, little, tmp_path):
    workers = {
        "a": little | {"env": {"GREETING": "a"}, "path_prefix": "/a", "recovery": ["cold"]},
        "b": little | {"env": {"GREETING": "b"}, "models": ["org/b"], "recovery": ["cold"]},
        "chat": {"model": seeded_model(), "device": "cpu", "recovery": ["cold"]},
    }
    server = start("run", "-c", write_config(tmp_path / "stoker.toml", workers))
    assert get(server, "/a/x?y=1")["calls"] == ["/x?y=1"]
    assert server.http.get("/ab").status_code == 404
    for model, greeting in [("a", "a"), ("b", "b"), ("org/b", "b")]:
        assert server.http.post("/v1/embeddings", json={"model": model}).json()["greeting"] == greeting
    assert server.complete("A", model="chat")["object"] == "text_completion"
    assert "a, org/b, chat" in server.http.post("/v1/completions", json={"prompt": "A"}).json()["error"]["message"]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["no-such-program"], ["no-such-program"]),
        ([sys.executable, "-S", "-c", "print('bad day'); raise SystemExit(3)"], ["exited with code 3", "bad day"]),
    ],
)
def test_a_program_that_cannot_start_says_why(command, words, tmp_path):
    result = stoker("serve", "--port", 0, "--state-dir", tmp_path, "--", *command, expect=1)
    assert all(word in result.stderr.splitlines()[-1] for word in words), result.stderr


def test_a_program_that_never_gets_ready_says_why(program):
    server = program(command=["sh", "-c", "echo thinking; sleep 600"], start_timeout="200ms", restart_limit=0)
    failure = wait_for(lambda: server.worker()["state"] == "failed" and server.worker(), "failure")["failure"]
    assert "did not get ready within 200 ms" in failure and "thinking" in failure
