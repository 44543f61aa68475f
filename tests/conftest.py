from pathlib import Path

import pytest
from support.paths import HAS_GPU, SMOLLM
from support.server import Server

pytest.register_assert_rewrite("support.answers", "support.stream_cases")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("no GPU on this host")


@pytest.fixture(scope="session")
def smollm():
    """The folder of the real SmolLM2-135M-Instruct."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(SMOLLM, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["onnx/*"]))


@pytest.fixture
def start(tmp_path):
    """Starts `stoker ARGUMENTS` in this test's state folder. Each is shut down afterwards, and must exit cleanly."""
    servers = []

    def start(*arguments, state=tmp_path / "state", **options):
        servers.append(Server(state, *arguments, **options))
        return servers[-1]

    yield start
    for server in servers:
        print(server.log())
        server.close()
