"""vLLM calls `register` in each of its processes."""

from stoker_plugin.patching import patch
from stoker_plugin.vllm import engine, server


def register() -> None:
    patch("vllm", "0.26", engine.PATCHES | server.PATCHES)
