import re

import pytest
from support.models import seeded_model
from support.paths import LIBEXEC


@pytest.mark.gpu
def test_a_kernel_in_cuda_tile_survives_a_snapshot(engine, tmp_path):
    if b"grouped_tile" not in (LIBEXEC / "stoker-cuda.so").read_bytes():
        pytest.skip("built without a compiler for CUDA Tile C++; tools/get-cuda-tile fetches one")
    keys = {"model": seeded_model("tiny-qwen3-moe"), "max_sequences": 4, "max_step_tokens": 32}
    first = engine("cuda:0", recovery=["cold"], options={"state": tmp_path / "first"}, **keys)
    assert first.text()
    first.close()
    tuned = (tmp_path / "first/tuning/chat.toml").read_text()
    forced, count = re.subn(r"grouped_rows = \d+, columns = \d+", "grouped_rows = 16, columns = 128", tuned)
    assert count > 0
    (tmp_path / "tile.toml").write_text(forced)

    server = engine("cuda:0", recovery=["snapshot"], tuning=tmp_path / "tile.toml", **keys)
    before = server.text()
    assert "tuned" not in server.cli("logs", "chat").stdout, "the worker has replaced the Tile kernel"
    for _ in range(2):
        assert server.kill_worker()["route"] == "snapshot"
        assert server.text() == before
