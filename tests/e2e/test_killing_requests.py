"""A request that kills its worker is found and refused, and an engine that hangs is replaced."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.faults import poisoned_by
from support.server import wait_for


def error_code(response):
    return json.loads(response.text.strip().splitlines()[-1].removeprefix("data: "))["error"]["code"]


def test_a_prompt_that_gets_the_engine_killed_is_refused(engine):
    server = engine(recovery=["cold"], restart_backoff="1ms", options={"env": poisoned_by("poison", signal.SIGKILL)})
    answer = server.text()
    for _ in range(3):
        refusal = server.http.post("/v1/completions", json={"prompt": "poison"})
        assert (refusal.status_code, error_code(refusal)) == (500, "request_kills_worker")
    assert server.text() == answer
    assert server.worker()["deaths"] == 5  # one that anybody could have caused, two for suspicion, two on trial


@pytest.mark.parametrize(("stream", "prompt"), [(False, "poison"), (True, "poison"), (True, "slow poison")])
def test_a_client_that_repeats_a_killing_request_does_not_fail_the_program(serving, mirror, stream, prompt):
    """Slow poison kills after the first event."""
    server = serving({"app": mirror(restart_limit=3, restart_backoff="1ms")})
    codes = [error_code(server.http.post("/", json={"prompt": prompt, "stream": stream})) for _ in range(8)]
    assert codes == ["worker_fault"] * 2 + ["request_kills_worker"] * 6
    assert server.http.post("/", content="food").status_code == 200
    assert server.worker()["deaths"] == 3


def test_under_retry_safe_the_bystanders_of_a_killing_request_are_answered(serving, mirror, tmp_path):
    server = serving({"app": mirror(retry_safe=True, restart_backoff="1ms")})
    with ThreadPoolExecutor() as pool:
        bystanders = [pool.submit(server.http.post, "/wait", content=str(i)) for i in range(2)]
        wait_for(lambda: server.worker()["requests"]["running"] == 2, "the bystanders")
        assert error_code(server.http.post("/", content="poison")) == "request_kills_worker"
        (tmp_path / "go-on").touch()
        assert [each.result().status_code for each in bystanders] == [200, 200]
    assert server.worker()["deaths"] in (3, 4)


def test_a_request_that_is_answered_between_deaths_is_no_suspect(serving, mirror, tmp_path):
    server = serving({"app": mirror(restart_backoff="1ms")})
    with ThreadPoolExecutor() as pool:
        for _ in range(4):
            (tmp_path / "go-on").unlink(missing_ok=True)
            asking = pool.submit(server.http.get, "/wait")
            wait_for(lambda: server.worker()["requests"]["running"] == 1, "the request")
            os.kill(server.wait(), signal.SIGKILL)
            assert error_code(asking.result()) == "worker_fault"
            (tmp_path / "go-on").touch()
            assert server.http.get("/wait").status_code == 200


def test_a_request_whose_client_hangs_up_on_a_sound_answer_is_no_suspect(serving, mirror, tmp_path):
    """The `openai` client hangs up at [DONE], which may be before the end of the response."""
    server = serving({"app": mirror(restart_limit=2, restart_backoff="1ms")})
    request = {"method": "POST", "url": "/", "json": {"prompt": "bad luck", "stream": True}}
    for _ in range(4):
        (tmp_path / "bad-luck").touch()
        assert error_code(server.http.request(**request)) == "worker_fault"
        with server.http.stream(**request) as response:
            assert response.status_code == 200 and "one" in next(response.iter_lines())
        wait_for(lambda: server.worker()["requests"]["running"] == 0, "the hang-up to be noticed")


@pytest.mark.slow
@pytest.mark.parametrize("condition", ["hung", "busy", "waiting for a client"])
def test_vllms_preset_replaces_only_an_engine_that_hangs(serving, mirror, tmp_path, condition):
    """The mirror stands in for vLLM's server, whose /health stays 200 while its engine hangs."""
    keys = mirror(preset="vllm", stall_timeout="500ms", public_paths=["/wait"], env={"ENGINE": condition})
    server = serving({"app": keys})
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(server.http.post, "/wait")
        if condition == "hung":
            assert "it hung" in server.cause_of(asking.result().text)
        else:
            wait_for(lambda: server.cli("logs", "app", expect=None).stdout.count("scraped") >= 4, "several looks")
            (tmp_path / "go-on").touch()
            assert asking.result().status_code == 200
