"""Each kind of failure, and what it leaves in the record."""

import os
import signal

import pytest
from support.faults import FAULTY_GPU, ILLEGAL_ADDRESS, poisoned_by
from support.server import is_running, wait_for
from support.streams import Stream, frozen_stream

LONG = {"prompt": "A", "max_tokens": 2000, "ignore_eos": True, "temperature": 1, "seed": 2}


def death_of(server, pid):
    return wait_for(lambda: [death for death in server.events("death") if death["pid"] == pid], "the record")[0]


def interrupt_a_stream(server, number):
    pid = server.wait(standby=1)
    stream = frozen_stream(server, pid, tokens=200, **LONG)
    os.kill(pid, number)
    if number != signal.SIGSTOP:
        os.kill(pid, signal.SIGCONT)
    return stream.finish(), death_of(server, pid)


def test_after_a_segfault_the_cache_is_not_trusted(engine):
    server = engine(standby=1)
    expected = Stream(server, **LONG).finish()
    stream, death = interrupt_a_stream(server, signal.SIGSEGV)
    assert stream.choices() == expected.choices()
    assert (death["signal"], death["requests"]) == (signal.SIGSEGV, 1)
    assert len(server.events("kv_distrusted")) == 1
    assert server.worker()["kv"]["cached"] <= LONG["max_tokens"] // 64  # those of the first stream are gone


@pytest.mark.gpu
def test_after_a_sticky_cuda_error_streams_are_recomputed(engine):
    server = engine("cuda:0", standby=1, options={"env": FAULTY_GPU})
    stream, death = interrupt_a_stream(server, ILLEGAL_ADDRESS)
    assert len(stream.token_ids) == LONG["max_tokens"]
    assert "illegal" in death["cause"]
    assert len(server.events("kv_distrusted")) == 1


def test_a_stopped_worker_is_replaced(engine, device):
    server = engine(device, standby=1, stall_timeout="1s")
    stream, death = interrupt_a_stream(server, signal.SIGSTOP)
    assert len(stream.token_ids) == LONG["max_tokens"]
    assert "no progress" in death["cause"]

    # Also one that has nothing to do.
    server.wait(standby=1)
    (standby,) = server.pids("standby")
    os.kill(standby, signal.SIGSTOP)
    assert death_of(server, standby)["role"] == "standby"
    server.wait(standby=1, without=[standby])
    assert len(server.events("death")) == 2


def test_a_crash_loop_backs_off_and_then_fails(engine):
    server = engine(recovery=["cold"], restart_limit=3, restart_backoff="50ms")
    answer = server.text()
    waits_ms = [server.kill_worker()["phases"].get("backoff") for _ in range(3)]
    assert waits_ms[0] is None and waits_ms[1] >= 50 and waits_ms[2] >= 100

    os.kill(pid := server.wait(), signal.SIGSTOP)
    waiting = Stream(server, prompt="A")
    wait_for(lambda: server.worker()["requests"]["waiting"] == 1, "the request")
    os.kill(pid, signal.SIGKILL)
    assert waiting.join().error["status"] == 503 and "SIGKILL" in server.cause_of(waiting.error["message"])
    worker = server.worker()
    assert worker["state"] == "failed" and "SIGKILL" in worker["failure"]
    assert server.http.get("/health").status_code == 503

    server.cli("start", "chat")
    assert server.text() == answer


def test_work_between_deaths_is_no_crash_loop(engine):
    server = engine(recovery=["cold"], restart_limit=1)
    for _ in range(4):
        server.text()
        assert "backoff" not in server.kill_worker()["phases"]


def test_a_request_is_held_no_longer_than_hold_timeout(engine):
    server = engine(recovery=["cold"], restart_backoff="1h", hold_timeout="200ms")
    server.wait()
    server.kill_worker()
    os.kill(server.wait(), signal.SIGKILL)
    wait_for(lambda: server.worker()["state"] == "backoff", "the back-off")
    response = server.http.post("/v1/completions", json={"prompt": "A"})
    assert (response.status_code, response.json()["error"]["code"]) == (503, "hold_timeout")


def test_a_stream_that_is_held_too_long_ends_with_an_error(engine, fuses):
    server = engine(recovery=["cold"], restart_backoff="1h", hold_timeout="200ms", options={"env": fuses.env})
    pid = server.wait()
    stream = frozen_stream(server, pid, **LONG)
    with fuses.at_every_message("stoker-worker"):
        os.kill(pid, signal.SIGKILL)
        assert "no instance came up within 200 ms" in server.cause_of(stream.join().error["message"])
    assert not stream.done
    wait_for(lambda: server.worker()["kv"]["in_use"] == 0, "the pages")


def test_only_the_request_that_kills_workers_is_failed(engine):
    server = engine(standby=1, options={"env": poisoned_by("poison")})
    pid = server.wait(standby=1)
    expected = Stream(server, **LONG).finish()
    bystanders = [frozen_stream(server, pid, tokens=10, **LONG), Stream(server, **LONG), Stream(server, **LONG)]
    wait_for(lambda: server.worker()["requests"]["waiting"] == 2, "the other requests")

    culprit = Stream(server, prompt="A", user="poison")
    wait_for(lambda: server.worker()["requests"]["waiting"] == 3, "the culprit")
    os.kill(pid, signal.SIGCONT)
    assert culprit.join().error["status"] == 500 and "alone" in culprit.error["message"]
    assert [stream.finish().token_ids for stream in bystanders] == [expected.token_ids] * 3
    assert len(server.events("death")) == 4  # two with company, two alone
    assert Stream(server, prompt="A", user="poison").join().error["code"] == "request_kills_worker"
    assert len(server.events("death")) == 4


def test_a_dead_spare_is_replaced(engine, device):
    server = engine(device, standby=1, parked=1)
    active = server.wait(standby=1, parked=1)
    spares = server.pids("standby") + server.pids("standby", "parked")
    for pid in spares:
        os.kill(pid, signal.SIGKILL)
    assert server.wait(standby=1, parked=1, without=spares) == active
    assert not any(map(is_running, spares))
