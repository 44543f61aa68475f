"""Environments in which Stoker's programs meet faults that no signal gives. See tests/e2e/saboteur.cpp."""

import contextlib
import itertools
import signal

from support.paths import TEST_BIN

SABOTEUR = {"LD_PRELOAD": str(TEST_BIN / "saboteur.so"), "ASAN_OPTIONS": "verify_asan_link_order=0"}

# With FAULTY_GPU, this signal makes a worker run a kernel that writes to an illegal address.
FAULTY_GPU = SABOTEUR
ILLEGAL_ADDRESS = signal.SIGUSR1


def poisoned_by(text, number=signal.SIGABRT):
    """A worker dies of that signal on receiving a request that holds the text."""
    return SABOTEUR | {"STOKER_SABOTEUR_POISON": text, "STOKER_SABOTEUR_SIGNAL": str(int(number))}


class Fuses:
    """Kills one of Stoker's programs at each of the messages that it gets during an operation, in turn."""

    def __init__(self, folder):
        self.folder = folder
        self.env = SABOTEUR | {"STOKER_SABOTEUR_FUSES": str(folder)}
        folder.mkdir()

    @contextlib.contextmanager
    def at_every_message(self, program):
        """Meanwhile no process of that program survives a message."""
        (self.folder / program).mkdir()
        yield
        (self.folder / program).rmdir()

    def at_each_message(self, program, prepare, operate):
        """Calls `prepare()`, then `operate(blown)` with a fuse lit, until one does not blow. Returns how many did."""
        fuse = self.folder / program
        for length in itertools.count(1):
            prepare()
            fuse.write_bytes(bytes(length))
            operate(lambda: fuse.stat().st_size == 0)
            left = fuse.stat().st_size
            fuse.unlink()
            if left:
                return length - 1
