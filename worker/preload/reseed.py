"""Reseeds Python's global random generators in a restored copy, unless the program has seeded them itself.

reseed.c runs this before the program's first line, under Python 3.8 or later. It imports only modules that are built
into the interpreter, so the program finds the same modules as it would without Stoker.
"""

import posix
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

reseeders: "list[Callable[[], None]]" = []


def is_repeatable(seed: object) -> bool:
    """Whether a fresh start would use this seed again. It would not use a reading of the clock, in any unit."""
    if isinstance(seed, (int, float)):
        return not any(abs(seed - int(time.time()) * 1000**power) < 3600 * 1000**power for power in range(4))
    return seed is not None


def after_each_call(module: "Any", name: str, note: "Callable[..., None]") -> None:
    """Has `note(result, *arguments)` called after each call of the module's function."""
    original = getattr(module, name)

    def wrapper(*arguments: object, **keywords: object) -> object:
        result = original(*arguments, **keywords)
        note(result, *arguments, *keywords.values())
        return result

    wrapper.__module__, wrapper.__doc__ = module.__name__, original.__doc__
    wrapper.__name__ = wrapper.__qualname__ = name
    setattr(module, name, wrapper)


def track_seeding(module: "Any", getter: str, setter: str, fingerprint: "Callable[[], int]", forks: bool) -> None:
    """For a module whose generator does not remember its seed. `forks` says that it reseeds itself in a forked child.

    Libraries save the state, seed it and put it back, so states that were saved while unseeded are recognised.
    """
    seeded = False
    unseeded_states: set[int] = set()
    seed_afresh = module.seed

    def on_seed(_result: object = None, seed: object = None, *_: object) -> None:
        nonlocal seeded
        seeded = is_repeatable(seed)

    def on_get(*_: object) -> None:
        if reseeders and not seeded and len(unseeded_states) < 100_000:
            unseeded_states.add(fingerprint())

    def on_set(*_: object) -> None:
        nonlocal seeded
        seeded = bool(reseeders) and fingerprint() not in unseeded_states

    after_each_call(module, "seed", on_seed)
    after_each_call(module, getter, on_get)
    after_each_call(module, setter, on_set)
    if forks:
        posix.register_at_fork(after_in_child=on_seed)
    reseeders.append(lambda: None if seeded else seed_afresh())


def track_random(random: "Any") -> None:
    state = random.getstate
    track_seeding(random, "getstate", "setstate", lambda: hash(state()), forks=True)


def track_numpy(random: "Any") -> None:
    state = random.get_state

    def fingerprint() -> int:
        parts = state(legacy=False)["state"].values()
        return hash(tuple(part.tobytes() if hasattr(part, "tobytes") else part for part in parts))

    track_seeding(random, "get_state", "set_state", fingerprint, forks=False)


def track_torch(torch: "Any") -> None:
    """PyTorch's generators remember their seeds."""
    cpu = torch.default_generator
    drawn = {cpu.initial_seed()}
    after_each_call(torch, "seed", drawn.add)

    def reseed_torch() -> None:
        seed = cpu.initial_seed()
        chosen = seed not in drawn and is_repeatable(seed)
        if not chosen:
            cpu.seed()
        for gpu in torch.cuda.default_generators if torch.cuda.is_initialized() else ():
            own = gpu.initial_seed()  # one that PyTorch drew has 53 bits
            if not (chosen if own == seed else own < 2**32 and is_repeatable(own)):
                gpu.seed()

    reseeders.append(reseed_torch)


class ImportWatcher:
    """A finder that lets the others find a module, and tracks the module once it has been executed."""

    def __init__(self) -> None:
        self.trackers = {"random": track_random, "numpy.random": track_numpy, "torch": track_torch}

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in self.trackers:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            self.track_after_execution(spec.loader, name)
        return spec

    def track_after_execution(self, loader: "Any", name: str) -> None:
        execute = loader.exec_module

        def execute_and_track(module: "Any") -> None:
            execute(module)
            # A module of the program's own may have the same name.
            if module.__name__ == name and name in self.trackers and hasattr(module, "seed"):
                self.trackers.pop(name)(module)

        loader.exec_module = execute_and_track


def reseed() -> None:
    if ssl := sys.modules.get("_ssl"):  # its OpenSSL may be linked in, where reseed.c cannot find it
        ssl.RAND_add(posix.urandom(48), 48.0)
    while reseeders:
        reseeders.pop()()
    watcher.trackers.clear()


watcher = ImportWatcher()
sys.meta_path.insert(0, watcher)
