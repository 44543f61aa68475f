"""A restored program's memory has the same bytes, and its processes share the same parts of it."""

import sys
from pathlib import Path

import pytest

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
