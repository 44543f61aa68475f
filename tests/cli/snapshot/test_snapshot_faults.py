"""A fault at any step of an export or an import loses no snapshot and leaves nothing behind."""

import os
import random
import re
import shutil
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.archives import NEW, OLD, Store, archive_with, region_entries
from support.server import wait_for

# The system calls that change the disk, by the names of any architecture.
STEPS = "/^(write|fsync|ftruncate|fchmod|fchmodat|flock|mkdir|mkdirat|linkat|rename.*|unlink|unlinkat|rmdir)$"
FAULTS = ["signal=KILL", "error=ENOSPC"]
BULK = random.Random(1).randbytes(3 << 20)


def each_fault(fault, trace, attempt):
    """Calls `attempt` with a wrapper that lists its steps, and then once for each with one that makes it fail."""
    assert attempt(["strace", "-qqy", "-o", trace, "-e", "signal=none", "-e", f"trace={STEPS}"]) == 0
    turns = Counter()
    outcomes = []
    for line in trace.read_text().splitlines():
        call = line.split("(")[0]
        turns[call] += 1
        if not re.match(r"\w+\(\d+<(pipe|anon_inode):", line):  # these have no disk
            injection = f"inject={call}:{fault}:when={turns[call]}"
            outcomes.append(attempt(["strace", "-o", trace, "-e", f"trace={call}", "-e", injection]))
    assert set(outcomes) - {0} == ({1} if "error" in fault else {-signal.SIGKILL})


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("replaces", [False, True])
def test_an_export_is_whole_or_absent(store, tmp_path, fault, replaces):
    whole, before = store.run("export", NEW, "-").stdout, store.files()
    out = tmp_path / "out"

    def attempt(wrapper):
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        if replaces:
            (out / "archive").write_bytes(b"earlier")
        code = store.run("export", NEW, out / "archive", wrapper=wrapper).returncode
        left = {path.name: path.read_bytes() for path in out.iterdir()}
        # Linux cannot replace a file with a nameless one, so a kill just before the rename leaves a whole second one.
        if replaces and code < 0 and len(left) == 2:
            assert sorted(left.values()) == sorted([whole, b"earlier"]) and left["archive"] == b"earlier"
        elif left != {"archive": whole}:
            assert code != 0 and left == ({"archive": b"earlier"} if replaces else {})
        assert store.files() == before
        return code

    each_fault(fault, tmp_path / "trace", attempt)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("adds_regions", [False, True])
def test_an_import_is_whole_or_absent(store, tmp_path, fault, adds_regions):
    archive = archive_with(region_entries())
    if not adds_regions:
        store.text("rm", NEW)
    before = store.files()
    copy = Store(tmp_path / "copy")
    after = before | {f"{NEW}{name}" for name in ("", "/image", "/regions")}
    after |= {f"{NEW}/image/{name}" for name in ("memory.bin", "pstree.img")} | {f"{NEW}/manifest.json"}
    after |= set(region_entries())

    def attempt(wrapper):
        shutil.rmtree(copy.state, ignore_errors=True)
        shutil.copytree(store.state, copy.state)
        code = copy.run("import", "-", stdin=archive, wrapper=["env", "STOKER_CRIU=/nowhere", *wrapper]).returncode
        if code == 1:
            assert copy.files() in (before, after)
        for snapshot in copy.ids():  # which also sweeps up after a kill
            assert copy.json("verify", snapshot)["intact"]
        assert copy.files() == after or (code != 0 and copy.files() == before)
        return code

    each_fault(fault, tmp_path / "trace", attempt)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_import_cleans_up_itself(empty, number):
    default_signals = ["env", "--default-signal"]
    with subprocess.Popen([*default_signals, *empty.command("import", "-")], stdin=subprocess.PIPE) as importing:
        importing.stdin.write(archive_with(region_entries(BULK))[: 2 << 20])
        importing.stdin.flush()
        wait_for(lambda: any(name.endswith("0.bin") for name in empty.files()), "the region to be begun")
        importing.send_signal(number)
        assert importing.wait() == -number
    assert empty.files() == set()


def test_an_export_to_a_closed_pipe_says_so(store):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = subprocess.run(store.command("export", NEW, "-"), stdout=pipe, stderr=subprocess.PIPE, check=False)
    assert done.returncode == 1 and b"Broken pipe" in done.stderr


def on_a_mount(options, folder, prepare="true"):
    """A wrapper that prints what its command leaves on the mount."""
    if subprocess.run(["unshare", "--mount", "true"], check=False).returncode != 0:
        pytest.skip("mounting needs root")
    script = f'mount {options} "$0" && {prepare} && "$@"; code=$?; find "$0" -mindepth 1 ! -name .lock; exit $code'
    return ["unshare", "--mount", "sh", "-c", script, folder]


def test_a_full_disk_fails_an_export_cleanly(store, tmp_path):
    (out := tmp_path / "out").mkdir()
    full = on_a_mount("-t tmpfs -o size=4k none", out, prepare='head -c 4096 /dev/zero >"$0/.lock"')
    done = store.run("export", NEW, out / "archive", wrapper=full)
    assert (done.returncode, done.stdout) == (1, b"") and b"No space left" in done.stderr


# The second has room for the declared bytes, but not for the blocks that the files take.
@pytest.mark.parametrize(("size", "words"), [(1 << 20, b"is needed"), (len(BULK) + 4096, b"No space left")])
def test_a_full_disk_fails_an_import_cleanly(empty, size, words):
    empty.folder.mkdir(parents=True)
    small = on_a_mount(f"-t tmpfs -o size={size},mode=700 none", empty.folder)
    done = empty.run("import", "-", stdin=archive_with(region_entries(BULK)), wrapper=small)
    assert (done.returncode, done.stdout) == (1, b"") and words in done.stderr


def test_a_read_only_store_is_read_and_not_changed(store, tmp_path):
    read_only = on_a_mount('--bind -o ro "$0"', store.folder)
    for arguments in (["list"], ["verify", NEW], ["export", NEW, tmp_path / "archive"]):
        assert store.run(*arguments, wrapper=read_only).returncode == 0
    for arguments in (["rm", NEW], ["import", tmp_path / "archive"]):
        assert b"Read-only file system" in store.run(*arguments, wrapper=read_only).stderr
    assert store.ids() == [NEW, OLD]


def test_processes_share_a_store(store, empty):
    archives = [archive_with({}), archive_with(region_entries(BULK)), store.run("export", OLD, "-").stdout]
    commands = [["list"], ["prune"], ["rm", NEW], ["rm", OLD], ["verify", NEW], ["inspect", OLD], ["export", NEW, "-"]]

    def use(seed):
        choose = random.Random(seed).choice
        for _ in range(12):
            assert empty.run("import", "-", stdin=choose(archives)).stderr == b""
            done = empty.run(*choose(commands))
            assert done.returncode == 0 or b"there is no snapshot" in done.stderr or b"has been removed" in done.stderr
            assert b"cannot be used" not in done.stdout

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(use, range(4)))
    empty.text("prune", "--keep", "0")
    assert empty.files() == set()
