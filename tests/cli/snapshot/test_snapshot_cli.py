"""The snapshot commands that need no supervisor. The store in format-1 must stay readable, so it is never rewritten."""

import json
import os
import pty
import random
import subprocess
import tarfile

import pytest
import zstandard
from support.archives import (
    MANIFEST,
    MEMORY,
    NEW,
    OLD,
    REGION,
    REGION_CHECKSUMS,
    REGION_LIST,
    archive_with,
    entries,
    region_entries,
    sealed,
    tar,
)


def test_format_1_is_listed_and_inspected(store):
    newest, oldest = store.json("list")["snapshots"]
    assert (newest["id"], newest["worker"], newest["path"], newest["bytes"]) == (
        NEW,
        "chat",
        str(store.folder / NEW),
        42,
    )
    assert oldest["reason"] == "depends on /models/smol/config.json, which is gone"
    details = store.json("inspect", "7f3a")
    assert details["regions"] == [{"name": "weights", "bytes": 256 << 20}]
    assert [(restore["ms"], restore["error"]) for restore in details["restores"]] == [
        (250, ""),
        (9, "port 8001 is in use"),
    ]
    shown = store.text("inspect", "7f3a")
    for fact in ("580.159", "stoker-worker (uses the GPU)", "2.5 s", "2, of which 1 failed", "which is gone"):
        assert fact in shown


def test_an_empty_store_lists_nothing(empty):
    assert empty.ids() == []
    assert empty.text("list").startswith("no snapshots in")


def test_verify_names_the_corrupt_part(store):
    assert store.json("verify", NEW)["intact"]
    (store.folder / NEW / "image/memory.bin").write_bytes(b"stands for Memory\n")
    verdict = store.run("verify", NEW)
    assert (verdict.returncode, verdict.stdout.decode()) == (
        1,
        f"snapshot {NEW} is corrupt: memory.bin does not match its checksum\n",
    )


def test_diff_shows_only_what_differs(store):
    differences = store.json("diff", OLD, NEW)["differences"]
    assert [difference["what"] for difference in differences] == ["driver", "file /models/smol/config.json"]
    assert "driver: 580.159 -> 595.71\n" in store.text("diff", OLD, NEW)
    assert store.text("diff", NEW, NEW) == "no differences\n"


def test_prune_and_rm(store):
    assert store.run("rm", "7f3").returncode == 1
    assert store.json("prune", "--keep", "1")["removed"] == [OLD]
    assert store.json("rm", "7f3")["removed"] == [NEW]
    assert not any(path.is_dir() for path in store.folder.iterdir())


def test_an_export_is_a_plain_zstd_tar_and_imports_twice(store, empty, tmp_path):
    file = tmp_path / "chat.tar.zst"
    store.text("export", NEW, file)
    with zstandard.open(file) as plain, tarfile.open(fileobj=plain, mode="r|") as archive:
        assert {entry.name: archive.extractfile(entry).read() for entry in archive} == entries()
    for _ in range(2):
        assert empty.json("import", file)["id"] == NEW
    assert empty.json("verify", NEW)["intact"]


def test_an_import_from_a_pipe_says_why_this_host_cannot_run_it(store, empty):
    said = empty.text("import", "-", stdin=store.run("export", OLD, "-").stdout)
    assert said.startswith(f"imported snapshot {OLD}; this host cannot run it: it ")


def test_import_and_inspect_give_every_reason(empty):
    manifest = json.loads(entries()[MANIFEST])
    manifest["host"]["cpu_features"] += ["avx1024", "avx2048"]
    manifest["host"]["machine"] = os.uname().machine
    manifest["identity"]["user"] = "no-such-user"
    manifest["files"] = [{"path": f"/nowhere/{number}"} for number in range(20)]
    no_criu = ["env", "STOKER_CRIU=/nowhere/criu"]
    imported = empty.run("import", "-", stdin=archive_with({MANIFEST: sealed(manifest)}), wrapper=no_criu)
    for said in (imported.stdout.decode(), empty.run("inspect", NEW, wrapper=no_criu).stdout.decode()):
        for words in ("avx1024, avx2048", 'no user "no-such-user"', "/nowhere/0, which is gone", "and 14 more"):
            assert words in said
        assert "it lacks its regions (weights)" in said
    reasons = json.loads(empty.run("inspect", NEW, "--json", wrapper=no_criu).stdout)["reasons"]
    assert len(reasons) == 23 and reasons[-1].startswith("needs CRIU and its privileges: ")


def test_saved_regions_are_counted_shown_verified_and_removed(store):
    before = store.json("inspect", NEW)["bytes"]
    said = store.text("import", "-", stdin=archive_with(region_entries()))
    assert "with its regions" in said and "lacks" not in said
    details = store.json("inspect", NEW)
    assert (details["bytes"], details["region_bytes"]) == (before + 19, 19)
    assert details["saved_regions"] == [{"name": "weights", "device": "cuda:0", "bytes": 19, "writable": False}]
    assert "region weights: 256.0 MiB -> 19 B, saved (cuda:0, read-only)" in store.text("diff", OLD, NEW)
    assert b"/regions/0.bin" in zstandard.decompress(store.run("export", NEW, "-").stdout, 1 << 20)

    (store.folder / REGION).write_bytes(b"stands for Weights\n")
    assert b"regions/0.bin does not match its checksum" in store.run("verify", NEW).stdout
    store.text("prune", "--keep", "0")
    assert store.files() == set()


@pytest.mark.parametrize(
    ("command", "verb"), [("export", "exporting"), ("import", "importing"), ("verify", "verifying")]
)
def test_progress_is_shown_on_a_terminal_alone(store, tmp_path, command, verb):
    file = tmp_path / "archive"
    file.write_bytes(archive_with({}))
    arguments = {"export": [NEW, file], "import": [file], "verify": [NEW]}[command]
    assert store.run(command, *arguments).stderr == b""
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as errors:
        subprocess.run(store.command(command, *arguments), stdout=subprocess.DEVNULL, stderr=errors, check=True)
        os.write(terminal, b"$")
        text = b""
        while not text.endswith(b"$"):
            text += shown.read(4096)
    assert f"{verb} 100% of 42 B".encode() in text and text.endswith(b"\r\x1b[K$")


def test_a_failed_export_keeps_the_earlier_file(store, tmp_path):
    file = tmp_path / "out" / "chat.tar.zst"
    file.parent.mkdir()
    file.write_text("earlier")
    (store.folder / NEW / "image/pstree.img").unlink()
    assert b"pstree.img is missing" in store.run("export", NEW, file).stderr
    assert [path.read_text() for path in file.parent.iterdir()] == ["earlier"]


REGIONS = region_entries()
BAD_ARCHIVES = {
    "empty": (b"", "truncated"),
    "uncompressed": (tar(entries()), "not a zstd file"),
    "no tar": (zstandard.compress(b"x" * 4096), "not a tar archive"),
    "truncated": (archive_with({})[:-1], "truncated"),
    "altered part": (archive_with({MEMORY: b"stands for Memory\n"}), "memory.bin does not match its checksum"),
    "altered manifest": (archive_with({MANIFEST: entries()[MANIFEST].replace(b"chat", b"chit")}), "its checksum"),
    "newer": (archive_with({MANIFEST: b'{"format": 99}'}), "it has format 99"),
    "no manifest": (archive_with({MANIFEST: None}), "does not begin with"),
    "missing part": (archive_with({MEMORY: None}), "memory.bin is missing"),
    "extra file": (archive_with({f"{NEW}/image/plugin.so": b""}), "does not account for"),
    "larger than declared": (archive_with({MEMORY: bytes(8 << 20)}), "but its manifest says 18"),
    "endless padding": (zstandard.compress(tar(entries()) + bytes(8 << 20)), "goes on after its end"),
    "absolute": (archive_with({"/escaped": b""}), "leads out"),
    "parent": (archive_with({f"{NEW}/../../escaped": b""}), "leads out"),
    "link": (archive_with({MEMORY: "../../../escaped"}), "is a link"),
    "altered region": (archive_with(REGIONS | {REGION: b"stands for Weights\n"}), "0.bin does not match its checksum"),
    "altered list": (archive_with(REGIONS | {REGION_LIST: REGIONS[REGION_LIST].replace(b":0", b":1")}), "its checksum"),
    "another's list": (archive_with(region_entries(snapshot=OLD)), f"is that of snapshot {OLD}"),
    "no list": (archive_with(REGIONS | {REGION_LIST: None}), "does not account for"),
    "missing region": (archive_with(REGIONS | {REGION: None}), "0.bin is missing"),
    "no checksums": (archive_with(REGIONS | {REGION_CHECKSUMS: None}), "checksums is missing"),
    "region larger than declared": (archive_with(REGIONS | {REGION: bytes(8 << 20)}), "says 19"),
    "region larger than the disk": (archive_with(region_entries(bytes=1 << 49)), "is needed"),
    "region larger than any disk": (archive_with(region_entries(bytes=2**64 - 1)), "impossible region"),
    "unknown region": (archive_with(region_entries(name="../../escaped")), "impossible region"),
    "unknown device": (archive_with(region_entries(device="cuda:-1")), "impossible region"),
    "region is a link": (archive_with(REGIONS | {REGION: "/etc/passwd"}), "is a link"),
}


def assert_refused(store, archive, reason=""):
    refusal = store.run("import", "-", stdin=archive)
    assert refusal.returncode == 1
    assert reason in refusal.stderr.decode() and refusal.stderr.count(b"\n") == 1
    assert {path.name for path in store.state.rglob("*")} <= {"snapshots", ".lock"}


@pytest.mark.parametrize("kind", BAD_ARCHIVES)
def test_a_bad_archive_is_refused_and_leaves_nothing(empty, kind):
    assert_refused(empty, *BAD_ARCHIVES[kind])


@pytest.mark.parametrize("with_regions", [False, True])
def test_an_export_cut_anywhere_is_refused(store, empty, with_regions):
    whole = archive_with(REGIONS) if with_regions else store.run("export", NEW, "-").stdout
    for length in (*random.Random(1).sample(range(len(whole)), 20), len(whole) - 4):
        assert_refused(empty, whole[:length])
