"""Polls and idle WebSockets neither wake a program nor keep it awake."""

import contextlib

import pytest
from support.server import PATIENCE_S, wait_for

websockets = pytest.importorskip("websockets")
pytest.importorskip("websockets.sync.client")

GOING_AWAY = 1001


@contextlib.contextmanager
def open_websocket(server, path="/socket"):
    """One that has been used, and that pings all the time."""
    url = server.url.replace("http", "ws") + path
    with websockets.sync.client.connect(url, proxy=None, ping_interval=0.1, ping_timeout=None) as socket:
        socket.send("hello")
        assert socket.recv(PATIENCE_S) == "hello"
        yield socket


def close_code(socket):
    with pytest.raises(websockets.ConnectionClosed) as closed:
        socket.recv(PATIENCE_S)
    return closed.value.rcvd.code


def test_polling_does_not_wake_a_program(serving, mirror):
    server = serving({"app": mirror(models=["org/m"])})
    own_list = server.get("/v1/models")
    server.cli("park", "app")
    another_users = server.http.get("/v1/models", headers={"Authorization": "Bearer other"}).json()
    assert [model["id"] for model in another_users["data"]] == ["org/m"]
    assert server.get("/v1/models") == own_list
    assert 'stoker_worker_state{worker="app",state="parked"} 1' in server.http.get("/metrics").text
    assert server.get("/healthz") == {"status": "ok", "state": "parked"}
    assert server.worker()["wakes"] == 0
    assert server.get("/work")["name"] == "app"


def test_polls_and_an_idle_websocket_do_not_keep_a_program_awake(serving, mirror):
    server = serving({"app": mirror(park_after="500ms")})
    with open_websocket(server) as socket:
        wakes = server.worker()["wakes"]
        wait_for(lambda: server.get("/health/deep").get("state") == "parked", "the park")
        assert close_code(socket) == GOING_AWAY
    assert server.worker()["wakes"] == wakes


@pytest.mark.parametrize("command", [("park", "app"), ("restart", "app"), ("reload", "--exec")], ids=" ".join)
def test_an_idle_websocket_is_closed_for_a_command(serving, mirror, command):
    server = serving({"app": mirror(hold_timeout="2h")}, drain_timeout="1h")
    with open_websocket(server) as socket:
        server.cli(*command)
        assert close_code(socket) == GOING_AWAY
    assert server.get()["name"] == "app"


def test_a_websocket_counts_again_when_it_is_used(serving, mirror):
    server = serving({"app": mirror()})
    with open_websocket(server) as socket:
        wait_for(lambda: server.worker()["requests"]["running"] == 0, "it to fall idle")

        def counts_after_a_message():
            socket.send("again")
            return socket.recv(PATIENCE_S) == "again" and server.worker()["requests"]["running"] == 1

        wait_for(counts_after_a_message, "it to count")
    wait_for(lambda: server.worker()["requests"]["running"] == 0, "it to end")
