"""A store and an export that Stoker 0.1.0 (commit c2593ce) wrote, which must stay readable and so are never rewritten.

The worker was /srv/idle, a static program that only accepts connections. The supervisor had an empty environment, and
was shown a neutral kernel release and CPU.
"""

import shutil
from pathlib import Path

import pytest

RELEASED = Path(__file__).with_name("written-by-0.1.0")
ID = "1b379d1588b413cc"


def copy_the_store(store):
    shutil.copytree(RELEASED / "snapshots", store.folder)
    for path in (store.state, *store.state.rglob("*")):
        path.chmod(0o700 if path.is_dir() else 0o600)


def import_the_export(store):
    store.text("import", RELEASED / "export.tar.zst")


@pytest.mark.parametrize("obtain", [copy_the_store, import_the_export])
def test_it_lists_inspects_verifies_and_exports(empty, obtain):
    obtain(empty)
    (listed,) = empty.json("list")["snapshots"]
    assert (listed["id"], listed["worker"], listed["automatic"]) == (ID, "idle", False)
    assert "depends on /srv/idle, which is gone" in listed["reasons"]
    details = empty.json("inspect", ID)
    assert (details["format"], details["criu"], details["identity"]["cwd"]) == (1, "4.2.1", "/srv")
    assert empty.json("verify", ID)["intact"]

    archive = empty.run("export", ID, "-").stdout
    empty.text("rm", ID)
    empty.text("import", "-", stdin=archive)
    for file in (RELEASED / "snapshots" / ID).glob("*/*"):
        assert (empty.folder / ID / "image" / file.name).read_bytes() == file.read_bytes()
