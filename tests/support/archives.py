"""The snapshot commands on a store, and archives made by hand from docs/reference/snapshots.md."""

import io
import json
import struct
import subprocess
import tarfile

import xxhash
import zstandard

from support.paths import ROOT, STOKER

FIXTURE = ROOT / "tests/cli/snapshot/format-1"
OLD, NEW = "7f3a000000000001", "7f3b000000000002"
MANIFEST, MEMORY = f"{NEW}/manifest.json", f"{NEW}/image/memory.bin"
REGION_LIST, REGION, REGION_CHECKSUMS = (f"{NEW}/regions/{name}" for name in ("list.json", "0.bin", "checksums"))


class Store:
    def __init__(self, state):
        self.state = state
        self.folder = state / "snapshots"

    def command(self, *arguments):
        return [STOKER, "--state-dir", self.state, "snapshot", *arguments]

    def run(self, *arguments, stdin=b"", wrapper=()):
        return subprocess.run([*wrapper, *self.command(*arguments)], input=stdin, capture_output=True, check=False)

    def text(self, *arguments, stdin=b""):
        done = self.run(*arguments, stdin=stdin)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    def json(self, *arguments):
        return json.loads(self.text(*arguments, "--json"))

    def ids(self):
        return [snapshot["id"] for snapshot in self.json("list")["snapshots"]]

    def files(self):
        return {str(path.relative_to(self.folder)) for path in self.folder.rglob("*") if path.name != ".lock"}


def entries():
    names = ("manifest.json", "image/memory.bin", "image/pstree.img")
    return {f"{NEW}/{name}": (FIXTURE / NEW / name).read_bytes() for name in names}


def tar(files):
    """A value that is text is a link's target."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, contents in files.items():
            entry = tarfile.TarInfo(name)
            if isinstance(contents, str):
                entry.type, entry.linkname, contents = tarfile.SYMTYPE, contents, b""
            entry.size = len(contents)
            archive.addfile(entry, io.BytesIO(contents))
    return packed.getvalue()


def archive_with(changes):
    """A change to None leaves an entry out."""
    ordered = {MANIFEST: None, REGION_LIST: None} | entries() | changes
    return zstandard.compress(tar({name: contents for name, contents in ordered.items() if contents is not None}))


def sealed(document):
    """The text of a manifest or a list of regions, with its checksum."""
    body = {key: value for key, value in document.items() if key != "checksum"}
    text = json.dumps(body, separators=(",", ":"), ensure_ascii=False)
    return json.dumps(body | {"checksum": xxhash.xxh3_128_hexdigest(text.encode())}).encode()


def checksum_of(contents):
    blocks = (xxhash.xxh3_128_intdigest(contents[at : at + 2**20]) for at in range(0, len(contents), 2**20))
    return xxhash.xxh3_128_hexdigest(b"".join(struct.pack("=QQ", *divmod(block, 2**64)) for block in blocks))


def region_entries(contents=b"stands for weights\n", snapshot=NEW, **changes):
    region = {"name": "weights", "device": "cuda:0", "bytes": len(contents), "writable": False} | changes
    return {
        REGION_LIST: sealed({"id": snapshot, "regions": [region]}),
        REGION: contents,
        REGION_CHECKSUMS: f"{checksum_of(contents)}\n".encode(),
    }
