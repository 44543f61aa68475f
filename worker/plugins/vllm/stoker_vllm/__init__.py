"""Stoker's plug-in for vLLM, which lets a successor continue a stream. vLLM loads it in each of its processes.

It changes parts of vLLM that are no public interface, so it acts only on the releases that it was tested with.
"""

import importlib.abc
import importlib.machinery
import logging
import sys
from collections.abc import Callable, Sequence
from types import ModuleType

from stoker_vllm import engine, server

TESTED_RELEASES = ("0.26.",)

Patch = Callable[[ModuleType], None]


class PatchOnImport(importlib.abc.MetaPathFinder):
    """Patches a module once vLLM has imported it, so that no process loads the modules of another."""

    def __init__(self, patches: dict[str, Patch]) -> None:
        self.patches = patches

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path, target) if name in self.patches else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            self.patches[name](module)

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def register() -> None:
    version = sys.modules["vllm"].__version__
    if not version.startswith(TESTED_RELEASES):
        logging.getLogger("vllm.stoker").warning("Stoker cannot continue the streams of vLLM %s", version)
        return
    patches = engine.PATCHES | server.PATCHES
    sys.meta_path.insert(0, PatchOnImport(patches))
    for name in patches.keys() & sys.modules.keys():
        patches[name](sys.modules[name])
