"""Named memory that outlives the process."""

import ctypes
import operator

from stoker import _connection, _dlpack, _native


class Region:
    """A named region, mapped at one address for the rest of this process's life.

    With `nbytes`, the region is created if nobody has done so: `must_fill` is then true until `commit()`. A region
    that exists keeps its own size. Without `nbytes`, the call waits until another process has committed the region.
    Names that begin with "shared/" are common to all workers. `device` is "cpu" or "cuda:N".

    Through DLPack it is a vector of uint8: `torch.from_dlpack(region)`, and likewise NumPy, CuPy or JAX.
    """

    def __init__(self, name: str, nbytes: int | None = None, *, device: str = "cpu", writable: bool = False) -> None:
        if "\0" in name + device:
            raise _native.BadInputError(f"cannot use the region {name!r} on {device!r}: there is a NUL character")
        if nbytes is not None and not 0 <= operator.index(nbytes) < 2**64:
            raise _native.BadInputError(f'the region "{name}" cannot have {nbytes} bytes')
        flags = (0 if nbytes is None else _native.REGION_CREATE) | (_native.REGION_WRITABLE if writable else 0)
        options = _native.RegionOptions(name.encode(), device.encode(), nbytes or 0, 0, flags)
        self._handle = ctypes.c_void_p()
        with _connection.lock:
            _native.region_open(_connection.worker(), ctypes.byref(options), ctypes.byref(self._handle))
        self.name = name
        self.device = device
        self.writable = writable

    @property
    def address(self) -> int:
        return int(_native.region_data(self._handle))

    @property
    def nbytes(self) -> int:
        return int(_native.region_size(self._handle))

    @property
    def must_fill(self) -> bool:
        """True if this process created the region and has yet to commit it. New GPU memory is not cleared."""
        return bool(_native.region_must_fill(self._handle))

    def commit(self) -> None:
        """Waits for the GPU, makes the region read-only unless it is `writable`, and lets other processes have it."""
        with _connection.lock:
            _native.region_commit(_connection.worker(), self._handle)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, _, index = self.device.partition(":")
        return (_dlpack.CUDA, int(index)) if kind == "cuda" else (_dlpack.CPU, 0)

    def __dlpack__(
        self,
        *,
        stream: object = None,  # nothing to order: the region itself has no work queued
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        device = self.__dlpack_device__()
        if copy or dl_device not in (None, device):
            raise BufferError(f'the region "{self.name}" is exported only in place, on {self.device}')
        versioned = max_version is not None and max_version[0] >= 1
        writable = self.writable or self.must_fill
        return _dlpack.capsule(self.address, self.nbytes, device, writable=writable, versioned=versioned)

    def __repr__(self) -> str:
        return f"Region({self.name!r}, {self.nbytes}, device={self.device!r}, writable={self.writable})"
