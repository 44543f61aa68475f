"""libstoker.so through ctypes. stoker.h says what each call does."""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

STATUS_BAD_INPUT = 2
REGION_CREATE = 1
REGION_WRITABLE = 2
EVENT_DETACH = 1
EVENT_GONE = 2


class Error(RuntimeError):
    """A call failed. The message is one line that says why."""


class BadInputError(Error, ValueError):
    """The arguments or the order of the calls are wrong, so trying again cannot help."""


class RegionOptions(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("device", c_char_p),
        ("bytes", c_uint64),
        ("reserve_bytes", c_uint64),
        ("flags", c_uint32),
    )


_library = ctypes.CDLL(str(Path(__file__).with_name("libstoker.so")))


def _function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((f"stoker_{name}", _library))


def _raise_on_failure(status: int, *_: object) -> None:
    if status != 0:
        message = _last_error().decode(errors="replace")
        raise BadInputError(message) if status == STATUS_BAD_INPUT else Error(message)


def _fallible(name: str, *arguments: Any) -> Any:
    function = _function(name, c_int, *arguments)
    function.errcheck = _raise_on_failure
    return function


_last_error = _function("last_error", c_char_p)
connect = _fallible("connect", POINTER(c_void_p))
supervised = _function("supervised", c_bool, c_void_p)
region_open = _fallible("region_open", c_void_p, POINTER(RegionOptions), POINTER(c_void_p))
region_must_fill = _function("region_must_fill", c_bool, c_void_p)
region_data = _function("region_data", c_void_p, c_void_p)
region_size = _function("region_size", c_uint64, c_void_p)
region_commit = _fallible("region_commit", c_void_p, c_void_p)
warm = _fallible("warm", c_void_p)
fd = _function("fd", c_int, c_void_p)
poll = _fallible("poll", c_void_p, POINTER(c_int))
suspend = _fallible("suspend", c_void_p)
fault = _fallible("fault", c_void_p, c_int, c_char_p)
