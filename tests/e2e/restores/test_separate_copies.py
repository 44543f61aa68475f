"""Copies share no temporary files, addresses or locks by accident, and what cannot be kept apart is refused."""

import os
import shutil
import socket
import sys
from contextlib import closing

import pytest
from support.paths import TEST_BIN
from support.restores import free_fixed_port, reason, route
from support.server import wait_for
from support.stand_in import PYTHON_PATH


def test_each_copy_has_its_own_temporary_files_and_sees_those_of_others(app, folder):
    code = """
        import signal, tempfile
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        scratch, file = tempfile.TemporaryDirectory(), tempfile.NamedTemporaryFile()
        Path(scratch.name, "warm").symlink_to(file.name)
        file.write(b"warm ")
        def answer(word):
            file.write(word.encode())
            file.flush()
            return Path(scratch.name, "warm").read_text() + Path(tempfile.gettempdir(), "upload").read_text()
    """
    server = app(code)
    (folder / "tmp/upload").write_text("!")
    for word in "ab":
        assert server.get("/" + word) == f"warm {word}!"
        server.cli("restart", "app")
        server.wait()
    assert route(server) == "snapshot" and "Error" not in server.cli("logs", "app").stdout


def test_files_are_renamed_into_and_out_of_a_copys_temporary_folder(app, folder):
    code = """
        import tempfile
        scratch = Path(tempfile.mkdtemp())
        def answer(word):
            (scratch / "tree").mkdir()
            (scratch / "tree/file").write_text(word)
            (scratch / "tree/link").symlink_to("file")
            os.rename(scratch / "tree", "data/tree")
            os.replace("data/upload", scratch / "upload")
            with open(scratch / "unfinished", "w"):
                try:
                    os.rename(scratch / "unfinished", "data/unfinished")
                except OSError:
                    return sorted(os.listdir(scratch))
    """
    server = app(code)
    (folder / "data/upload").touch()
    assert server.get("/a") == ["unfinished", "upload"]
    assert os.listdir(folder / "data") == ["tree"] and (folder / "data/tree/link").read_text() == "a"


def test_each_copy_of_a_static_program_reaches_its_own_listeners_and_renames_its_files(program, folder):
    shutil.copy(TEST_BIN / "static-caller", folder)
    command = ["./static-caller", str(free_fixed_port())]
    server = program(command=command, cwd=folder, ready="tcp", replicas=2, recovery=["snapshot"])
    for _ in range(2):
        server.wait(active=2)
        assert [server.get() for _ in range(4)] == ["done"] * 4
        assert server.kill_worker()["route"] == "snapshot"
    assert (folder / "data/output").exists()


def test_others_reach_the_copy_that_serves_at_the_programs_fixed_addresses(app, folder):
    port = free_fixed_port()
    code = f"""
        import socket, threading
        Path("admin").unlink(missing_ok=True)
        listeners = [socket.create_server(("127.0.0.1", {port})), socket.create_server("admin", family=socket.AF_UNIX)]
        os.chmod("admin", 0o640)
        said = []
        def attend(listener):
            while True:
                with listener.accept()[0] as caller, caller.makefile("rb") as lines:
                    said.append(lines.read().decode())
                    caller.sendall(b"heard")
        for listener in listeners:
            threading.Thread(target=attend, args=[listener], daemon=True).start()
        answer = lambda _: said
    """

    def tell(family, address, words):
        with socket.socket(family) as caller:
            if caller.connect_ex(address):
                return False
            caller.sendall(words)
            caller.shutdown(socket.SHUT_WR)
            return caller.recv(5) == b"heard"

    server = app(code, standby=1, ignore_files=["admin"])
    for _ in range(2):
        assert server.kill_worker()["route"] == "standby"
        server.wait(standby=1)
        wait_for(lambda: tell(socket.AF_INET, ("127.0.0.1", port), b"port"), "the port")
        wait_for(lambda: tell(socket.AF_UNIX, str(folder / "admin"), b"path"), "the path")
        assert server.get() == ["port", "path"] and (folder / "admin").stat().st_mode & 0o777 == 0o640
    server.cli("restart", "app", "--cold")
    assert tell(socket.AF_INET, ("127.0.0.1", port), b"port") and server.get() == ["port"]


def test_each_copy_reaches_its_own_listeners_and_shared_memory_and_the_hosts_services(app, folder):
    with socket.create_server(("127.0.0.1", 0)) as service:
        code = f"""
            import ctypes, signal, socket
            libc = ctypes.CDLL(None)
            libc.shmat.restype = ctypes.c_void_p
            count = ctypes.c_int.from_address(libc.shmat(libc.shmget(0, 4096, 0o600), None, 0))
            count.value = 10
            names = [os.path.abspath("tmp/inner.sock"), "\\0{folder.parent.name}-{os.getpid()}"]
            listeners = [socket.create_server(name, family=socket.AF_UNIX) for name in names]
            listeners.append(socket.create_server(("127.0.0.1", 0)))
            names.append(listeners[-1].getsockname())
            signal.signal(signal.SIGTERM, lambda *_: (os.unlink(names[0]), os._exit(0)))
            def answer(_):
                socket.create_connection({service.getsockname()}).close()
                for listener, name in zip(listeners, names):
                    listener.settimeout(30)
                    with socket.socket(listener.family) as client:
                        client.connect(name)
                        listener.accept()[0].close()
                count.value += 1
                return count.value
        """
        server = app(code)
        for _ in range(3):
            assert server.get() == 11
            server.cli("restart", "app")
            server.wait()
            assert route(server) == "snapshot"


@pytest.mark.parametrize("kind", ["lock", "port", "UDP port"])
def test_a_program_that_cannot_run_twice_gets_no_second_copy_and_restarts_in_turn(app, kind):
    port = free_fixed_port()
    take = {
        "lock": 'held = open("data/lock", "a"); fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)',
        "port": f'held = socket.create_server(("", {port}))',
        "UDP port": f'held = socket.socket(type=socket.SOCK_DGRAM); held.bind(("", {port}))',
    }
    server = app(f"import fcntl, socket\n{take[kind]}\nanswer = lambda _: 1", restart_limit=0)
    server.cli("restart", "app")
    assert route(server) == "snapshot"
    assert kind != "port" or socket.create_connection(("127.0.0.1", port)).close() is None
    server.cli("scale", "app", 2, expect=1)
    assert f"its {kind}" in server.log() and not server.events("set_aside")


def test_a_connection_that_a_restore_would_close_prevents_the_snapshot(app):
    with socket.create_server(("127.0.0.1", 0)) as database:
        code = f"import socket\nlink = socket.create_connection({database.getsockname()})\nanswer = lambda _: 1"
        with closing(app(code)) as server:
            assert f"port {database.getsockname()[1]}" in reason(server, "snapshot")
        assert app(code, after_restore=[{"path": "/reconnect"}]).worker()["snapshot"]


def test_a_child_that_has_inherited_a_writable_region_prevents_the_snapshot(app):
    code = """
        import signal, stoker
        region = stoker.Region("counts", 4096, device="cpu", writable=True)
        region.must_fill and region.commit()
        os.fork() or signal.pause()
        stoker.warm()
        answer = str
    """
    server = app(code, inherited={"PYTHONPATH": str(PYTHON_PATH)})
    assert "has inherited the writable region counts" in server.events("snapshot_failed")[0]["message"]
    assert server.get("/a") == "a"


def test_a_snapshot_that_holds_an_address_of_another_host_is_not_restored(program, folder):
    """Each host is a network namespace with one address on its loopback interface."""
    (folder / "main.py").write_text(
        "import socket, subprocess\nfrom answering import serve\n"
        "own = subprocess.check_output('ip -br address show lo', shell=True, text=True).split()[3].split('/')[0]\n"
        "inner = socket.create_server((own, 0))\nserve(str)\n"
    )
    for address in ("10.1.1.1", "10.1.1.2"):
        script = f'ip link set lo up && ip address add {address}/32 dev lo && exec "$@"'
        options = {"wrapper": ["unshare", "--net", "sh", "-c", script, "sh"]}
        with closing(program(command=[sys.executable, "main.py"], cwd=folder, ready="tcp", options=options)) as server:
            server.wait()
            start = server.worker()["last_recovery"]
    assert start["route"] == "cold" and "10.1.1.1, which is no address of this host" in start["skipped"]["snapshot"]
