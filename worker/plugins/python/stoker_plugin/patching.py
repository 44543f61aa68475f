"""Changes an engine's modules. These are no public interface, so only the releases that were tested are changed."""

import importlib.abc
import importlib.machinery
import logging
import sys
from collections.abc import Callable, Sequence
from types import ModuleType

Patches = dict[str, Callable[[ModuleType], None]]


class PatchOnImport(importlib.abc.MetaPathFinder):
    """Patches a module once the engine has imported it, so that no process loads the modules of another."""

    def __init__(self, patches: Patches) -> None:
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


def patch(engine: str, tested_release: str, patches: Patches) -> None:
    """`engine` is the name of a package that has been imported."""
    version = sys.modules[engine].__version__
    if not f"{version}.".replace("+", ".").startswith(f"{tested_release}."):
        logging.getLogger(f"{engine}.stoker").warning("Stoker cannot continue the streams of %s %s", engine, version)
        return
    sys.meta_path.insert(0, PatchOnImport(patches))
    for name in patches.keys() & sys.modules.keys():
        patches[name](sys.modules[name])
