"""A restored program behaves as a freshly started one would."""

import os
import re
import shutil
import socket
import socketserver
import sqlite3
import sys
import textwrap
import threading
from contextlib import closing, suppress
from pathlib import Path

import pytest
from support.paths import TEST_BIN
from support.server import wait_for
from support.stand_in import PYTHON_PATH


@pytest.fixture
def folder(tmp_path):
    """Where the program runs."""
    for name in ("app/data", "app/tmp"):
        (tmp_path / name).mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("answering.py"), tmp_path / "app")
    return tmp_path / "app"


@pytest.fixture
def app(program, folder):
    """Starts a worker that runs this code, which defines answer(word)."""

    def app(code, inherited=None, **keys):
        imports = "import os, sys\nfrom pathlib import Path\nfrom answering import serve\n"
        (folder / "main.py").write_text(f"{imports}{textwrap.dedent(code)}\nserve(answer)\n")
        env = {"TMPDIR": folder / "tmp", "XDG_CACHE_HOME": folder.with_name("cache")}
        keys = {"command": [sys.executable, "main.py"], "cwd": folder, "ready": "tcp", "env": env} | keys
        # By default the fastest route is taken, which for so small a program may be a cold start.
        keys.setdefault("recovery", ["standby", "snapshot"] if "standby" in keys else ["snapshot"])
        server = program(options={"env": inherited or {}}, **keys)
        server.wait(**{"active": keys.get("replicas", 1), "standby": keys.get("standby", 0)})
        return server

    return app


def route(server):
    return server.worker()["last_recovery"]["route"]


def reason(server, name):
    return next(each["reason"] for each in server.worker()["routes"] if each["route"] == name) or ""


def free_fixed_port():
    """Below the ports that the kernel and Stoker hand out."""
    for port in range(10000 + os.getpid() % 5000, 16000):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("", port))
            return port
    raise AssertionError("no port is free")


NOTES = """
    notes = Path("data/notes").read_text()
    def save():
        Path("data/next").write_text(notes)
        Path("data/next").replace("data/notes")
    def answer(word):
        global notes
        notes += word
        if word and "ON_EXIT" not in os.environ:
            save()
        return notes
    if "ON_EXIT" in os.environ:
        import signal
        signal.signal(signal.SIGTERM, lambda *_: (save(), os._exit(0)))
"""


def test_a_changed_input_is_named_and_rolled_out_while_a_crash_keeps_the_running_version(app, folder):
    weights = folder / "data/weights"
    weights.write_text("old")
    server = app('weights = Path("data/weights").read_text()\nanswer = lambda _: weights', standby=1)
    assert str(weights) in server.cli("snapshot", "inspect", server.worker()["snapshot"]).stdout
    assert server.worker()["changed"] is None
    weights.write_text("new")
    wait_for(lambda: f"{weights} has changed" in server.cli("status").stdout, "status to name the file")
    assert (server.kill_worker()["route"], server.get()) == ("standby", "old")
    server.cli("reload")
    assert (server.get(), server.worker()["changed"]) == ("new", None)


def test_beside_the_code_only_a_new_module_is_a_change_and_replicas_can_still_be_added(app, folder):
    code = """
        import importlib.metadata, importlib.util
        importlib.metadata.entry_points()
        found = bool(importlib.util.find_spec("plugin"))
        answer = lambda _: found
    """
    server = app(code)
    (folder / "README").touch()
    (folder / "outputs").mkdir()
    assert server.kill_worker()["route"] == "snapshot"
    (folder / "plugin.py").touch()
    server.cli("scale", "app", 2)
    server.cli("restart", "app")
    assert server.get()


def test_signals_do_not_disturb_a_program_that_is_being_watched(app):
    code = """
        import signal
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
        missed = sum(not (os.path.exists("main.py") and os.listdir("."))  for _ in range(3000))
        signal.setitimer(signal.ITIMER_REAL, 0)
        answer = lambda _: missed
    """
    assert app(code, recovery=["cold"]).get() == 0


def test_calls_that_are_reported_only_once_give_the_usual_results_and_miss_nothing(app, folder):
    (folder / "data/real").mkdir()
    (folder / "data/real/file").touch()
    (folder / "data/link").symlink_to("real")
    code = """
        import ctypes, itertools, subprocess
        late = Path("data/late").absolute()
        print("waiting", late.exists(), late.exists())
        subprocess.run(["sh", "-c", f"cat {late} {late}; echo text > {late}.new; mv {late}.new {late}"])
        text = late.exists() and late.read_text()

        def resolved_by(library):
            library.realpath.restype = ctypes.c_char_p
            for names in itertools.product(["real", "link", "file", "none", "..", ".", ""], repeat=3):
                path = os.path.join(os.path.abspath("data"), "/".join(names).lstrip("/")).encode()
                buffer = ctypes.create_string_buffer(4096)
                yield library.realpath(path, None) or ctypes.get_errno(), library.realpath(path, buffer), buffer.value
        ours, usual = (list(resolved_by(ctypes.CDLL(name, use_errno=True))) for name in (None, "libc.so.6"))
        answer = lambda _: [text, ours == usual]
    """
    server = app(code)
    assert server.get() == ["text\n", True]
    assert str(folder / "data/late") in server.cli("snapshot", "inspect", server.worker()["snapshot"]).stdout
    (folder / "data/real/none").touch()
    wait_for(lambda: "none has appeared" in server.cli("status").stdout, "status to name the file")


def test_large_weights_that_are_written_again_unchanged_are_no_new_version(app, folder, tmp_path):
    weights = folder / "data/weights"
    weights.write_bytes(bytes(20 << 20))
    server = app('Path("data/weights").read_bytes()\nanswer = str', recovery=["cold"])
    known = tmp_path / "state/checksums"
    wait_for(lambda: known.exists() and f"{weights.stat().st_ino} " in known.read_text(), "the checksum")
    Path(shutil.copy(weights, folder / "data/again")).replace(weights)
    wait_for(lambda: server.worker()["changed"] is None, "the rest of the hashing")
    assert server.ask("reload")["unchanged"] == ["app"]
    weights.write_bytes(bytes(20 << 20)[1:] + b"!")
    assert server.ask("reload")["changed"] == ["app"]


def test_saved_state_voids_spares_at_once_and_settles_on_cold_starts(app, folder):
    (folder / "data/notes").touch()
    server = app(NOTES, standby=1)
    (standby,), snapshot = server.pids("standby"), server.worker()["snapshot"]
    server.get("/a")
    wait_for(lambda: server.pids("standby") not in ([], [standby]), "a standby that knows the note")
    assert server.worker()["snapshot"] != snapshot
    assert (server.kill_worker()["route"], server.get()) == ("standby", "a")

    for word in "bcd":
        server.get("/" + word)
        assert server.kill_worker()["route"] == "cold"
    server.cli("restart", "app")
    assert server.get() == "abcd"
    for name in ("snapshot", "standby"):
        assert "data/notes" in reason(server, name) and "ignore_files" in reason(server, name)
    assert len(server.events("snapshot")) <= 3


def test_an_ignored_file_voids_nothing(app, folder):
    (folder / "data/notes").touch()
    server = app(NOTES, ignore_files=["app/data/n*"])
    server.get("/a")
    assert server.kill_worker()["route"] == "snapshot"


def test_what_a_replica_saves_as_it_stops_reaches_its_successor(app, folder):
    (folder / "data/notes").touch()
    server = app(NOTES, inherited={"ON_EXIT": "1"})
    for word in "abc":
        server.get("/" + word)
        server.cli("restart", "app")
    assert server.get() == "abc"


def test_logs_temporary_files_and_caches_void_nothing(app):
    code = """
        import logging.handlers, tempfile
        log = logging.FileHandler("app.log")
        cache = Path(os.environ["XDG_CACHE_HOME"])
        cache.mkdir(exist_ok=True)
        def answer(word):
            log.emit(logging.makeLogRecord({"msg": word}))
            Path(tempfile.mkstemp()[1]).write_text(word)
            (cache / "names").write_text(str([(entry, entry.read_text()) for entry in cache.iterdir()]))
        answer("warming up")
    """
    server = app(code, standby=1)
    server.get("/a")
    assert server.kill_worker()["route"] == "standby"
    server.close()
    assert route(app(code)) == "snapshot"


@pytest.mark.parametrize("journal", ["wal", "delete"])
@pytest.mark.parametrize(("place", "later_route"), [("app/data", "cold"), ("cache", "snapshot")])
def test_an_open_database_is_never_rewound(app, tmp_path, journal, place, later_route):
    file = tmp_path / place / "rows.db"
    file.parent.mkdir(exist_ok=True)
    code = f"""
        import sqlite3
        db = sqlite3.connect("{file}", check_same_thread=False, isolation_level=None)
        db.executescript("pragma journal_mode={journal}; create table if not exists rows(word); select * from rows")
        def answer(word):
            db.execute("insert into rows values (?)", [word * 9000])
            return "".join(row[0][0] for row in db.execute("select word from rows"))
    """
    server = app(code)
    server.get("/a")
    assert (server.kill_worker()["route"], server.get("/b")) == (later_route, "ab")
    server.close()
    with closing(sqlite3.connect(file, isolation_level=None)) as db:
        db.execute("insert into rows values ('c')")
    server = app(code)
    assert (route(server), server.get("/d")) == (later_route, "abcd")
    with closing(sqlite3.connect(file)) as db:
        assert db.execute("pragma integrity_check").fetchall() == [("ok",)]


def test_the_inherited_environment_is_an_input_but_for_stokers_key(app):
    def restarted(**inherited):
        with closing(app("answer = os.environ.get", inherited, ignore_env=["TRACE_*"])) as server:
            server.http.headers["Authorization"] = "Bearer first-key"
            assert (server.get("/PASSWORD"), server.get("/STOKER_API_KEY")) == (inherited["PASSWORD"], None)
            for snapshot in server.snapshots():
                assert inherited["PASSWORD"] not in Path(snapshot["path"], "manifest.json").read_text()
            return server.worker()["last_recovery"]

    restarted(PASSWORD="first-secret", STOKER_API_KEY="first-key")
    assert restarted(PASSWORD="first-secret", INVOCATION_ID="2", TRACE_ID="2")["route"] == "snapshot"
    assert "another value of $PASSWORD" in restarted(PASSWORD="second-secret")["skipped"]["snapshot"]


def test_the_engine_inherits_only_what_it_needs(engine):
    server = engine(options={"env": {"HF_TOKEN": "a-secret", "CUDA_MODULE_LOADING": "LAZY"}})
    inherited = Path(f"/proc/{server.wait()}/environ").read_bytes()
    assert b"CUDA_MODULE_LOADING=LAZY" in inherited and b"a-secret" not in inherited


GENERATORS = {
    "random": ("import random as r", "r.seed(7)", "r.random()"),
    "numpy": ("import numpy.random as r", "r.seed(7)", "r.rand()"),
    "torch": ("import torch as r", "r.manual_seed(2**50)", "r.rand(2).tolist()"),
}


def draws_of_two_copies(app, code):
    server = app(code)
    first = server.get()
    assert server.kill_worker()["route"] == "snapshot"
    return first, server.get()


@pytest.mark.parametrize("seeded", [False, True])
@pytest.mark.parametrize("name", ["random", "numpy", pytest.param("torch", marks=pytest.mark.slow)])
def test_a_global_generator_is_reseeded_unless_the_program_seeded_it(app, name, seeded):
    load, seed, draw = GENERATORS[name]
    first, second = draws_of_two_copies(app, f"{load}\n{seed * seeded}\n{draw}\nanswer = lambda _: {draw}")
    assert (first == second) == seeded


def test_openssl_a_forked_child_and_seeds_that_a_fresh_start_would_not_repeat(app):
    code = """
        import multiprocessing, numpy, random, ssl, time
        state = random.getstate()
        random.seed(1)
        random.setstate(state)
        numpy.random.seed(int(time.time()))
        def draw():
            return [random.random(), numpy.random.rand(), ssl.RAND_bytes(8).hex()]
        pool = multiprocessing.get_context("fork").Pool(1)
        answer = lambda _: draw() + pool.apply(draw)
        answer("")
    """
    first, second = draws_of_two_copies(app, code)
    assert len({*first, *second}) == 12


def test_copies_of_a_node_server_draw_different_numbers(program, folder):
    (folder / "main.js").write_text("""
        const crypto = require("crypto");
        const { randomInt, randomUUID, webcrypto } = crypto;
        const draw = () => [Math.random(), randomInt(2 ** 40), randomUUID(), webcrypto.randomUUID()];
        const answer = (_, response) => response.end(JSON.stringify([process.env.NODE_OPTIONS, ...draw()]));
        require("http").createServer(answer).listen(process.env.PORT, "127.0.0.1");
    """)
    env = {"NODE_OPTIONS": "--no-warnings"}
    server = program(command=["node", "main.js"], cwd=folder, env=env, ready="/", recovery=["snapshot"])
    first = server.get()
    assert server.kill_worker()["route"] == "snapshot"
    second = server.get()
    assert first[0] == second[0] == env["NODE_OPTIONS"] and len({*first[1:], *second[1:]}) == 8
    assert 0 <= first[1] < 1 and 0 <= first[2] < 2**40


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


@pytest.fixture(params=["port", "socket"])
def settings_service(request, tmp_path):
    """Tells each caller its `value`."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.sendall(self.server.value)

    if request.param == "port":
        service = socketserver.TCPServer(("127.0.0.1", 0), Handler)
    else:
        service = socketserver.UnixStreamServer(str(tmp_path / "settings"), Handler)
    service.value = b"1"
    threading.Thread(target=service.serve_forever, args=[0.01]).start()
    with service:
        yield service
        service.shutdown()


def test_what_a_program_fetches_as_it_starts_is_fetched_again_unless_it_is_ignored(app, settings_service):
    code = f"""
        import socket
        with socket.socket({int(settings_service.address_family)}) as link:
            link.connect({settings_service.server_address!r})
            value = link.recv(1).decode()
        answer = lambda _: value
    """
    with closing(app(code, standby=1)) as server:
        settings_service.value = b"2"
        assert server.ask("reload")["unchanged"] == ["app"]
        server.cli("restart", "app")
        assert server.get() == "2"
    settings_service.value = b"3"
    with closing(app(code)) as server:
        advice = re.search(r'add "(.*)" to `ignore_files`', server.worker()["last_recovery"]["skipped"]["snapshot"])
        assert (server.kill_worker()["route"], server.get()) == ("snapshot", "3")
        server.cli("stop", "app")
        settings_service.value = b"4"
        server.cli("start", "app")
        assert server.get() == "4"
    app(code, ignore_files=[advice[1]]).close()
    assert route(app(code, ignore_files=[advice[1]])) == "snapshot"


def test_connections_to_itself_to_nobody_and_to_a_model_hub_are_no_inputs(app, folder):
    (folder / "huggingface_hub").mkdir()
    (folder / "huggingface_hub/__init__.py").touch()
    with socket.create_server(("127.0.0.1", 0)) as hub:
        code = f"""
            import huggingface_hub, socket
            socket.create_connection({hub.getsockname()}).close()
            socket.socket().connect_ex(("127.0.0.1", {free_fixed_port()}))
            socket.socket(type=socket.SOCK_DGRAM).connect(("127.0.0.1", 9))
            own = socket.create_server(("127.0.0.1", 0)), socket.create_server("tmp/own", family=socket.AF_UNIX)
            links = socket.create_connection(own[0].getsockname()), socket.socket(socket.AF_UNIX)
            links[1].connect("tmp/own")
            ends = [listener.accept() for listener in own]
            with socket.create_server("tmp/closed", family=socket.AF_UNIX), socket.socket(socket.AF_UNIX) as greeting:
                greeting.connect("tmp/closed")  # whose file stays, as that of vLLM's handshake does
            answer = str
        """
        inherited = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}/"}
        app(code, inherited).close()
        assert route(app(code, inherited)) == "snapshot"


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


SHARING_PROGRAM = """
import hashlib, http.server, json, mmap, os, random, sys
rng, MIB = random.Random(sys.argv[2]), 1 << 20
file = os.memfd_create("shared")
os.ftruncate(file, 24 * MIB)
part = mmap.mmap(file, 10 * MIB, offset=rng.randrange(2048) * 4096)
areas = [mmap.mmap(-1, 13 * MIB), mmap.mmap(-1, 9 * MIB, mmap.MAP_PRIVATE), part, mmap.mmap(file, 24 * MIB)]
for area in areas * 6:
    start, length = rng.randrange(len(area) - 5 * MIB), rng.choice([1, 5000, MIB, 5 * MIB])
    area[start : start + length] = rng.choice([rng.randbytes, bytes])(length)
digest = lambda: [hashlib.md5(area).hexdigest() for area in areas]
first, (asked, ask), (answered, answer) = digest(), os.pipe(), os.pipe()
if os.fork() == 0:
    while os.read(asked, 1):
        areas[0][-1] ^= 1
        os.write(answer, b"!")

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        reply, last = {"same": digest() == first}, areas[0][-1]
        os.write(ask, b"?"), os.read(answered, 1)
        reply["shared"] = areas[0][-1] != last
        areas[0][-1] = last
        self.send_response(200), self.end_headers(), self.wfile.write(json.dumps(reply).encode())

http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


@pytest.mark.parametrize("seed", range(3))
def test_large_areas_of_memory_keep_their_bytes_and_stay_shared(program, seed):
    server = program(command=[sys.executable, "-S", "-c", SHARING_PROGRAM, "${PORT}", str(seed)], recovery=["snapshot"])
    assert server.kill_worker()["route"] == "snapshot"
    assert server.get() == {"same": True, "shared": True}
    assert (Path(server.snapshots()[0]["path"]) / "image/memory.huge").stat().st_size > 0
