"""Exports a range of bytes in the DLPack format."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from functools import cache

CPU = 1
CUDA = 2

_UNSIGNED = 1
_READ_ONLY = 1

# A capsule keeps the pointer to its name, so these must live for ever.
_NAME = b"dltensor"
_VERSIONED_NAME = b"dltensor_versioned"


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("type_code", c_uint8),
        ("type_bits", c_uint8),
        ("type_lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Managed(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("context", c_void_p), ("deleter", c_void_p))


class _ManagedVersioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
_keep_for_ever = ctypes.PYFUNCTYPE(None, py_object)(("Py_IncRef", ctypes.pythonapi))


@cache
def _describe(address: int, nbytes: int, device: tuple[int, int], writable: bool, versioned: bool) -> int:
    shape, strides = ctypes.pointer(c_int64(nbytes)), ctypes.pointer(c_int64(1))
    tensor = _Tensor(address, *device, 1, _UNSIGNED, 8, 1, shape, strides)
    flags = 0 if writable else _READ_ONLY
    managed = _ManagedVersioned(major=1, flags=flags, tensor=tensor) if versioned else _Managed(tensor)
    # A consumer reads it when its last tensor goes, which may be after this module has been torn down.
    _keep_for_ever(managed)
    return ctypes.addressof(managed)


def capsule(address: int, nbytes: int, device: tuple[int, int], *, writable: bool, versioned: bool) -> object:
    """The bytes as a uint8 vector. It has no deleter, so they must last as long as the process."""
    description = _describe(address, nbytes, device, writable, versioned)
    return _new_capsule(description, _VERSIONED_NAME if versioned else _NAME, None)
