"""SGLang calls `register` in its server, and then in each scheduler."""

from stoker_plugin.patching import patch
from stoker_plugin.sglang import engine, server


def register() -> None:
    patch("sglang", "0.5.17", engine.PATCHES | server.PATCHES)
