"""What a program has read, from files, its environment or a service, decides whether its snapshot may run."""

import re
import shutil
import socket
import socketserver
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest
from support.restores import free_fixed_port, reason, route
from support.server import wait_for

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


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_a_program_that_runs_nvcc_does_not_depend_on_the_names_in_the_temporary_folder(app, folder):
    (folder / "binding.cu").write_text("void nothing() {}")  # ptxas too lists that folder for a file with no kernel
    code = """
        import subprocess
        subprocess.run(["nvcc", "--cubin", "binding.cu", "-o", "/dev/null"], check=True)
        answer = str
    """
    server = app(code)
    (folder / "tmp/of-another-program").touch()
    assert server.kill_worker()["route"] == "snapshot"


@pytest.mark.parametrize("earlier", [[], ["first.txt"], ["Model2024.txt"]], ids=str)
def test_a_program_that_lists_the_temporary_folder_itself_finds_a_later_file(app, folder, earlier):
    for name in earlier:
        (folder / "tmp" / name).write_text("first")
    code = """
        texts = sorted(each.read_text() for each in Path(os.environ["TMPDIR"]).glob("*.txt"))
        answer = lambda _: texts
    """
    server = app(code)
    (folder / "tmp/second.txt").write_text("second")
    server.cli("restart", "app")
    assert (route(server), server.get()) == ("cold", ["first"] * len(earlier) + ["second"])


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


@pytest.mark.parametrize("spelling", ["str", "os.path.abspath"], ids=["relative", "absolute"])
def test_a_file_that_appears_while_the_program_looks_for_it_is_no_change(app, folder, spelling):
    """The program looks without a pause, so some of the files appear in the middle of a call."""
    code = f"""
        for name in map({spelling}, map("data/{{}}".format, range(40))):
            os.path.exists(name)
            Path(name + ".wanted").touch()
            while not os.path.exists(name):
                pass
        answer = str
    """

    def deliver():
        for number in range(40):
            wait_for((folder / f"data/{number}.wanted").exists, "the program to wait")
            (folder / f"data/{number}").touch()

    threading.Thread(target=deliver, daemon=True).start()
    server = app(code)
    assert server.worker()["last_recovery"]["snapshot"], server.log()


def test_no_file_is_missed_when_many_processes_read_more_than_their_notes_hold(app, folder):
    files = [folder / f"data/{number}{'-' * (number % 250)}" for number in range(9000)]
    for file in files:
        file.touch()
    code = """
        from multiprocessing import Pool
        with Pool(4) as pool:
            pool.map(Path.read_text, list(Path("data").absolute().iterdir()))
        answer = str
    """
    server = app(code)
    listing = server.cli("snapshot", "inspect", "--all", server.worker()["snapshot"]).stdout
    assert set(map(str, files)) <= set(listing.split())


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
