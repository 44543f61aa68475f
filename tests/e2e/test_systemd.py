"""Stoker as a service, with the test in systemd's place."""

import json
import shutil
import signal
import socket
import subprocess
from http.client import HTTPConnection

import psutil
import pytest
from support.paths import ROOT, STOKER
from support.server import PATIENCE_S, wait_for, write_config

# Makes standard input the socket that systemd would hand over.
ACTIVATED = ["sh", "-c", 'LISTEN_PID=$$ LISTEN_FDS=1 LISTEN_FDNAMES=http exec "$@" 3<&0 </dev/null', "sh"]


@pytest.fixture
def config(little, tmp_path):
    return write_config(tmp_path / "stoker.toml", {"app": little | {"recovery": ["cold"]}}, listen="127.0.0.1:0")


@pytest.mark.parametrize("abstract", [False, True])
def test_it_says_when_it_serves_lives_and_stops(start, config, tmp_path_factory, abstract):
    path = str(tmp_path_factory.mktemp("n") / "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("\0" * abstract + path)
        manager.settimeout(PATIENCE_S)
        server = start("run", "-c", config, env={"NOTIFY_SOCKET": "@" * abstract + path, "WATCHDOG_USEC": "600000"})

        def skip_to(wanted):
            while (message := manager.recv(256).decode()) != wanted:
                assert message == "WATCHDOG=1"

        skip_to("READY=1")
        assert server.http.get("/health").status_code == 200
        skip_to("WATCHDOG=1")
        assert not {"NOTIFY_SOCKET", "WATCHDOG_USEC"} & psutil.Process(server.wait()).environ().keys()
        server.cli("reload", "--exec")
        server.process.terminate()
        skip_to("STOPPING=1")
        skip_to("EXTEND_TIMEOUT_USEC=90000000")
        server.process.wait(PATIENCE_S)


def test_an_inherited_socket_replaces_listen_and_survives_a_reload(start, config, little):
    with socket.create_server(("127.0.0.2", 0)) as listener:
        address = listener.getsockname()
        early = socket.create_connection(address, PATIENCE_S)
        early.sendall(b"GET /who HTTP/1.1\r\nHost: stoker\r\n\r\n")
        server = start("run", "-c", config, wrapper=ACTIVATED, stdin=listener)
    with early:
        assert early.recv(12) == b"HTTP/1.1 200"
    assert server.url == "http://{}:{}".format(*address)
    for process in server.descendants():
        assert not [name for name in process.environ() if name.startswith("LISTEN_")]
        assert address not in [connection.laddr for connection in process.net_connections()]

    config.write_text("nonsense")
    server.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "cannot reload" in server.log(), "the refusal")
    write_config(config, {"app": little | {"recovery": ["cold"], "replicas": 2}})
    server.process.send_signal(signal.SIGHUP)
    server.wait(active=2)
    assert server.cli("reload").stdout == "unchanged: app\n"


def test_a_restart_behind_an_inherited_socket_drops_no_request(start, config):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        old = start("run", "-c", config, wrapper=ACTIVATED, stdin=listener)
        kept, newcomer = (HTTPConnection(*listener.getsockname(), timeout=PATIENCE_S) for _ in range(2))
        kept.request("GET", "/")
        birth = json.load(kept.getresponse())["birth"]
        kept.request("POST", "/", headers={"Content-Length": "2"})  # it reaches the worker only with its body
        old.process.terminate()
        wait_for(lambda: "shutting down" in old.log(), "the shutdown")
        old.ask("status")  # a turn of its loop later
        newcomer.request("GET", "/")
        kept.send(b"{}")
        last = kept.getresponse()
        assert (last.status, last.headers["Connection"], json.load(last)["birth"]) == (200, "close", birth)
        assert old.process.wait(PATIENCE_S) == 0
        start("run", "-c", config, wrapper=ACTIVATED, stdin=listener)
        assert json.load(newcomer.getresponse())["birth"] != birth


def test_an_inherited_socket_must_be_a_tcp_listener(config, tmp_path):
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        command = [*ACTIVATED, STOKER, "run", "-c", config, "--state-dir", tmp_path / "state"]
        result = subprocess.run(command, stdin=udp, capture_output=True, text=True, timeout=PATIENCE_S, check=False)
    assert result.returncode == 2 and "ListenStream" in result.stderr


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_units():
    units = [ROOT / "packaging/stoker.service", ROOT / "packaging/stoker.socket"]
    result = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True, check=True)
    assert "stoker." not in result.stderr  # an unknown key is only a warning
