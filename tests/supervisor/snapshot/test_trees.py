"""Whole process trees in sandboxes and through real CRIU."""

import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
from support.paths import LIBEXEC, TEST_BIN

NOBODY = 65534
TREE = ["sh", "-c", "sleep 600 & (setsid sleep 600 &); echo up; wait"]

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="namespaces and CRIU need root")


class Shell:
    """A running snapshot-shell."""

    def __init__(self, store, program=TEST_BIN / "snapshot-shell", **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([program, store], text=True, start_new_session=True, **pipes, **options)

    def __call__(self, action, **fields):
        print(json.dumps({"do": action, **fields}), file=self.process.stdin, flush=True)
        reply = json.loads(self.process.stdout.readline())
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply["result"]

    def kill(self):
        """Returns once all that it had started has ended too."""
        started = psutil.Process(self.process.pid).children(recursive=True)
        self.process.kill()
        self.process.communicate()
        assert_end(started)


def assert_end(processes):
    for process in processes:
        try:
            ended = os.pidfd_open(process.pid)
        except ProcessLookupError:
            continue
        assert select.select([ended], [], [], 20)[0], f"{process} lives on"
        os.close(ended)


@pytest.fixture
def open_shell(tmp_path):
    shells = []

    def open_shell(**options):
        shells.append(Shell(tmp_path / "store", **options))
        return shells[-1]

    yield open_shell
    for shell in shells:
        if shell.process.returncode is None:
            shell.kill()


@pytest.fixture
def unprivileged_shell(open_shell):
    """The build tree may be where only root can look, so the programs are copied."""
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        root.chmod(0o755)
        for program, folder in ((TEST_BIN / "snapshot-shell", "bin"), (LIBEXEC / "stoker-init", "libexec/stoker")):
            (root / folder).mkdir(parents=True)
            shutil.copy(program, root / folder)
        yield open_shell(program=root / "bin/snapshot-shell", cwd=root, user=NOBODY if os.geteuid() == 0 else None)


def free_ports(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


def get(port, path):
    return httpx.get(f"http://127.0.0.1:{port}/{path}", timeout=60, trust_env=False).json()


@needs_root
def test_nothing_outlives_a_killed_supervisor(open_shell):
    shell = open_shell()
    assert len(shell("start", argv=TREE)["pids"]) == 3
    sleeper = shell("start", argv=["sh", "-c", "echo up; exec sleep 600"])
    shell("restore", id=shell("dump", pid=sleeper["pid"])["id"], ports=[0])
    shell.kill()


def test_without_privileges_trees_still_end_and_the_lack_is_named(unprivileged_shell):
    assert "run as root" in unprivileged_shell("why_not")
    with pytest.raises(RuntimeError, match="cannot create namespaces"):
        unprivileged_shell("start", argv=TREE)
    assert len(unprivileged_shell("start", argv=TREE, isolated=False)["pids"]) == 3
    unprivileged_shell.kill()


@needs_root
@pytest.mark.parametrize(
    ("criu", "reason"),
    [("/nowhere/criu", "No such file"), ("/bin/false", "does not work here"), ("/bin/true", "is not CRIU")],
)
def test_a_criu_that_does_not_work_is_named_with_the_fix(open_shell, criu, reason):
    why_not = open_shell(env={**os.environ, "STOKER_CRIU": criu})("why_not")
    assert criu in why_not and reason in why_not and "tools/get-criu" in why_not


@needs_root
def test_a_restore_does_not_probe_the_kernel_again(open_shell, tmp_path):
    """CRIU keeps what it has probed only where /run is a tmpfs."""
    real = shutil.which("criu", path=f"{LIBEXEC / 'criu'}:{os.environ['PATH']}:/usr/sbin")
    log, criu = tmp_path / "restore.log", tmp_path / "criu"
    criu.write_text(f'#!/bin/sh\n[ "$1" != restore ] || set -- "$@" -v4 --log-file "{log}"\nexec "{real}" "$@"\n')
    criu.chmod(0o755)
    shell = open_shell(env={**os.environ, "STOKER_CRIU": str(criu)})
    snapshot = shell("dump", pid=shell("start", argv=["sh", "-c", "echo up; exec sleep 600"])["pid"])["id"]

    def restore_uses_cache():  # another test's dump may remove the file just then
        shell("restore", id=snapshot, ports=[0])
        return "Loaded kdat cache" in log.read_text()

    assert any(restore_uses_cache() for _ in range(3))


@needs_root
def test_copies_of_a_multi_process_server_run_side_by_side(open_shell, tmp_path):
    shell = open_shell()
    old_port, *ports, later_port = free_ports(5)
    outside = socket.create_server(("127.0.0.1", 0))
    outside_port = outside.getsockname()[1]
    program = [sys.executable, str(Path(__file__).with_name("tree_server.py"))]
    original = shell("start", argv=[*program, str(old_port), str(tmp_path), str(outside_port)])
    assert original["line"] == "ready"
    with outside, outside.accept()[0], httpx.Client(timeout=60, trust_env=False) as keeps_alive:
        assert keeps_alive.get(f"http://127.0.0.1:{old_port}/warm").json() == {"answers": ["WARM"] * 3, "count": 3}
        snapshot = shell("dump", pid=original["pid"], port=old_port)["id"]
        log = tmp_path / "engine.log"
        log.write_text(log.read_text() + "grown\n")

        copies = shell("restore", id=snapshot, ports=ports)
        for turn in (1, 2):
            for port in ports:
                assert get(port, f"p{port}") == {"answers": [f"P{port}"] * 3, "count": 3 + 3 * turn}
        assert (
            log.read_text().split() == ["warm"] * 3 + ["grown"] + [f"p{port}" for port in ports for _ in range(3)] * 2
        )
        with pytest.raises(httpx.ConnectError):
            get(old_port, "anybody")
        with pytest.raises(RuntimeError, match=f"port {ports[0]} is in use"):
            shell("restore", id=snapshot, ports=ports[:1])

        with ThreadPoolExecutor() as pool:
            fetched = pool.submit(get, ports[0], f"fetch/{outside_port}")
            with outside.accept()[0] as caller:
                caller.sendall(b"from outside")
            assert fetched.result() == "from outside"

    for copy in copies[:2]:
        dying = [psutil.Process(pid) for pid in copy["pids"]]
        os.kill(copy["pid"], signal.SIGKILL)
        assert_end(dying)
    log.unlink()
    shell("restore", id=snapshot, ports=[ports[0], later_port])
    assert [get(port, "again")["count"] for port in (ports[0], later_port, ports[2])] == [6, 6, 12]
    assert log.read_text().split() == ["again"] * 6
