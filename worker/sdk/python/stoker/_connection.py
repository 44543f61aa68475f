"""This process's one connection to the supervisor."""

import ctypes
import enum
import os
import threading

from stoker import _native

# The C library takes one call at a time.
lock = threading.RLock()

_worker = ctypes.c_void_p()
_forked = False


class Fault(enum.IntEnum):
    """What a worker's exit means for its successor."""

    FAILED = 0
    """A successor may do better."""
    BAD_INPUT = 1
    """The model or the settings cannot work: do not restart."""
    BAD_MEMORY = 2
    """An illegal address or the like: writable regions may be corrupt."""


def worker() -> ctypes.c_void_p:
    """Connects at the first call."""
    if _forked:
        raise _native.BadInputError("this process was forked from the one that speaks to Stoker; call it from there")
    if not _worker:
        with lock:
            if not _worker:
                _native.connect(ctypes.byref(_worker))
                os.environ.pop("STOKER_FD", None)  # Python has its own copy of the environment
    return _worker


def supervised() -> bool:
    """Whether this process runs under Stoker."""
    return bool(_native.supervised(worker()))


def report_fault(message: str, kind: Fault = Fault.FAILED) -> None:
    """Tells the supervisor why this process is about to exit."""
    _native.fault(worker(), Fault(kind), message.replace("\0", " ").encode(errors="replace"))


def _note_fork() -> None:
    global _forked
    _forked = bool(_worker) and bool(_native.supervised(_worker))


os.register_at_fork(after_in_child=_note_fork)
