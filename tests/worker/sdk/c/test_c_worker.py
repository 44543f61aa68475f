import os
import subprocess

from support.paths import BUILD, TEST_BIN
from support.stand_in import Handle, StandIn


def test_a_writable_region_comes_back_with_another_size():
    with StandIn() as supervisor:
        link = supervisor.link()
        worker = link.start([TEST_BIN / "c-worker"])
        link.expect("Warm")
        assert worker.stdout.readline() == "100 42\n"
        assert supervisor.regions["kv"].device == "cpu"
        for size in [2**20, 1]:
            with open(os.memfd_create("other"), "wb", buffering=0) as memory:
                memory.write(b"\7" * size)
                supervisor.commit(Handle("kv", "cpu", size, True, memory.fileno()))
                link.detach()
                link.attach()
            assert worker.stdout.readline() == f"{size} 7\n"
        link.hang_up()
        assert worker.wait() == 0


def test_the_same_program_runs_outside_stoker():
    assert subprocess.check_output([TEST_BIN / "c-worker"]) == b"100 42\n"


def test_the_shared_library_exports_the_api_alone():
    symbols = subprocess.check_output(["nm", "-Dj", "--defined-only", BUILD / "lib/libstoker.so"], text=True).split()
    assert symbols and all(symbol.startswith("stoker_") for symbol in symbols)
