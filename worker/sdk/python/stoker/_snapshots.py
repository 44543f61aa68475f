"""Saying that the program is warm, and the thread that then answers the supervisor."""

import ctypes
import os
import select
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from stoker import _connection, _native

Callback = TypeVar("Callback", bound=Callable[[], object])


class _Gate:
    """Any number of threads may be inside, or else it is closed. A thread that is inside may enter again."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside: list[int] = []
        self._closed_by: int | None = None

    @contextmanager
    def entered(self) -> Iterator[None]:
        me = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: self._closed_by in (None, me) or me in self._inside)
            self._inside.append(me)
        try:
            yield
        finally:
            with self._changed:
                self._inside.remove(me)
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed_by = threading.get_ident()
            self._changed.wait_for(lambda: not self._inside)

    def open(self) -> None:
        with self._changed:
            self._closed_by = None
            self._changed.notify_all()


_gate = _Gate()
_before: list[Callable[[], object]] = []
_after: list[Callable[[], object]] = []


def before_snapshot(callback: Callback) -> Callback:
    """Calls `callback` before each detach, on a background thread; the last one registered goes first."""
    _before.insert(0, callback)
    return callback


def after_restore(callback: Callback) -> Callback:
    """Calls `callback` each time the regions are back, on a background thread, in the order of registration."""
    _after.append(callback)
    return callback


@contextmanager
def using_regions() -> Iterator[None]:
    """Holds off a snapshot until the block ends. Entering waits for one under way, its callbacks included."""
    with _gate.entered():
        yield


def warm() -> None:
    """Says that warm-up is over and every region is open and committed. From now on a snapshot may be taken."""
    with _connection.lock:
        _native.warm(_connection.worker())
    if _connection.supervised():
        threading.Thread(target=_serve_then_exit, name="stoker", daemon=True).start()


def _suspend() -> None:
    _gate.close()
    for callback in _before:
        callback()
    with _connection.lock:
        _native.suspend(_connection.worker())
    for callback in _after:
        callback()
    _gate.open()  # not after a failure: the regions may be gone


def _serve() -> None:
    news = select.poll()
    news.register(_native.fd(_connection.worker()), select.POLLIN)
    event = ctypes.c_int()
    while event.value != _native.EVENT_GONE:
        news.poll()
        with _connection.lock:
            _native.poll(_connection.worker(), ctypes.byref(event))
        if event.value == _native.EVENT_DETACH:
            _suspend()


def _serve_then_exit() -> None:
    try:
        _serve()
        print("stoker: exiting, because the supervisor has gone", file=sys.stderr, flush=True)
    except BaseException as error:
        _connection.report_fault(f"{type(error).__name__} during a snapshot: {error}")
        traceback.print_exc()
    finally:
        os._exit(1)  # sys.exit would end only this thread
