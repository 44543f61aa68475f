"""Each way to install Stoker gives a tree that does the main job by itself, wherever it is put."""

import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from docs.manual import ENGINES
from docs.reader import Reader
from support.driver import FakeHost
from support.models import seeded_model
from support.paths import BUILD, LIBEXEC, ROOT
from support.server import wait_for, write_config
from support.slabs import slab_program

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

STAND_IN = [ENGINES / "vllm", "--port", "${PORT}"]

DICE = """
import http.server, random, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"%d" % random.getrandbits(63))
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""

LOAD_PLUG_INS = """
import importlib.metadata, inspect, runpy, sys
for plug_in in importlib.metadata.entry_points(group="vllm.general_plugins"):
    print("loaded", inspect.getfile(plug_in.load()), flush=True)
runpy.run_path(sys.argv[1])
"""


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def pack(generator, pattern, folder):
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-G", generator, "-B", folder)
    (package,) = folder.glob(pattern)
    return package


def install_with_cmake(folder):
    run("cmake", "--install", BUILD, "--prefix", folder / "prefix")
    return folder / "prefix"


def unpack_deb(folder):
    package = pack("DEB", "*.deb", folder)
    assert run("dpkg-deb", "--field", package, "Package") == "stoker\n"
    run("apt-get", "install", "--simulate", package)  # its dependencies can be met
    run("dpkg-deb", "--extract", package, folder / "root")
    return folder / "root/usr"


def unpack_tarball(folder):
    package = pack("TGZ", "*.tar.gz", folder)
    run("tar", "-xf", package, "-C", folder)
    return folder / package.name.removesuffix(".tar.gz")


def build_a_clone(folder):
    """In a mount namespace, the clone and its empty build folder hide the checkout's. ccache then knows their paths."""
    if not (ROOT / ".git").exists() or not shutil.which("ccache"):
        pytest.skip("this needs a git checkout, and ccache to make a second build quick")
    run("git", "clone", "--quiet", ROOT.as_uri(), folder / "clone")
    script = """
        mkdir "$0/clone/.deps" "$0/build"
        mount --rbind "$1/.deps" "$0/clone/.deps"
        mount --rbind "$0/clone" "$1"
        mkdir -p "$2" && mount --bind "$0/build" "$2"
        "$1/tools/quickstart" MODEL --help
        cmake --install "$2" --prefix "$0/prefix"
    """
    run("unshare", "--mount", "sh", "-ec", script, folder, ROOT, BUILD)
    return folder / "prefix"


@pytest.fixture(scope="module", params=[unpack_deb, unpack_tarball, install_with_cmake, build_a_clone])
def installed(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    yield Path(shutil.move(request.param(folder), folder / "moved café"))
    shutil.rmtree(folder)


@pytest.fixture
def prefix(installed, tmp_path, monkeypatch):
    """An installed tree, whose `stoker` the test runs."""
    monkeypatch.setattr("support.server.STOKER", installed / "bin/stoker")
    monkeypatch.chdir(tmp_path)
    return installed


@pytest.fixture
def serve(prefix, start, tmp_path):
    def serve(options=None, **keys):
        server = start("run", "-c", write_config(tmp_path / "stoker.toml", {"app": keys}), **(options or {}))
        server.wait()
        return server

    return serve


def mapped_by(pid):
    return {Path(mapped.path) for mapped in psutil.Process(pid).memory_maps()}


def test_it_has_all_that_the_build_has_and_no_link_to_the_outside(prefix):
    assert all(link.resolve().is_relative_to(prefix) for link in prefix.rglob("*") if link.is_symlink())
    built = [path.relative_to(BUILD) for path in LIBEXEC.rglob("*") if "__pycache__" not in path.parts]
    assert not [path for path in [*built, "include/stoker.h"] if not (prefix / path).exists()]


def test_it_serves_and_restores_a_model(prefix, start):
    server = start("serve", seeded_model(), "--port", 0, "--device", "cpu", "--recovery", "snapshot")
    pid = server.wait()
    before = server.text()
    assert Path(psutil.Process(pid).exe()).is_relative_to(prefix)
    assert not [path for path in mapped_by(pid) if path.is_relative_to(ROOT)]
    assert server.kill_worker()["route"] == "snapshot"
    assert server.text() == before


@pytest.mark.usefixtures("smollm")
def test_the_readme_can_be_followed(prefix, tmp_path):
    with closing(Reader(tmp_path, programs=prefix / "bin", examples=prefix / "share/doc/stoker/examples")) as reader:
        reader.follow(prefix / "share/doc/stoker/README.md")
        assert Path(psutil.Process(reader.server.pid).exe()).is_relative_to(prefix)
        assert reader.server.kill_worker()["route"] == "standby"


def test_a_copy_of_a_program_is_reseeded(serve):
    """By the preloaded library."""
    server = serve(command=[sys.executable, "-S", "-c", DICE, "${PORT}"], device="cpu", recovery=["snapshot"])
    wait_for(server.snapshots, "the snapshot")
    throws = set()
    for _ in range(2):
        assert server.kill_worker()["route"] == "snapshot"
        throws.add(server.get())
    assert len(throws) == 2


def test_a_program_gets_its_slabs(serve, tmp_path):
    host = FakeHost(tmp_path / "faults")
    server = serve(options={"env": host.env, "wrapper": host.wrapper}, **slab_program())
    server.get("/write/cache/private")
    assert server.kill_worker()["repaired_bytes"] == 2 << 20


def test_llama_server_gets_its_plug_in(prefix, serve):
    server = serve(command=[sys.executable, *STAND_IN], preset="llama-server", device="cpu", recovery=["cold"])
    assert prefix / "libexec/stoker/stoker-llama.so" in mapped_by(server.wait())


def test_vllm_finds_its_plug_in(prefix, serve):
    """The stand-in for vLLM is started by a program that loads plug-ins as vLLM does."""
    command = [sys.executable, "-c", LOAD_PLUG_INS, *STAND_IN]
    server = serve(command=command, preset="vllm", device="cpu", recovery=["cold"])
    logged = f"loaded {prefix}/libexec/stoker/python-plugin/stoker_plugin/vllm/__init__.py"
    wait_for(lambda: logged in server.cli("logs", "app").stdout, "the plug-in")
