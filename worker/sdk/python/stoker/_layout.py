"""Where named tensors lie in a region.

The region begins with a magic word, the length of a JSON table, and the table. Blocks follow, each aligned like a
fresh allocation. Tensors whose memory overlapped share a block, so that they still do.
"""

import json
import struct
from collections.abc import Mapping
from dataclasses import astuple, dataclass

import torch
from torch.utils.dlpack import from_dlpack

from stoker._native import BadInputError

_MAGIC = b"stoker\x00\x01"
_PREFIX = struct.Struct("=8sQ")
_ALIGNMENT = 512


@dataclass(frozen=True)
class Slot:
    block: int
    offset: int  # in elements, from the block's start
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass
class _Extent:
    """The bytes of one storage that some overlapping tensors cover."""

    start: int
    end: int
    names: list[str]


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def _byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset())
    return first * tensor.itemsize, (first + (last + 1 if tensor.numel() else 0)) * tensor.itemsize


def _extents(tensors: Mapping[str, torch.Tensor]) -> list[_Extent]:
    by_storage: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        # Unlike the address, this also tells storages on the meta device apart.
        by_storage.setdefault(id(tensor.untyped_storage()), []).append(name)
    extents: list[_Extent] = []
    for names in by_storage.values():
        covered = -1
        for (start, end), name in sorted((_byte_range(tensors[name]), name) for name in names):
            if start >= covered:
                extents.append(_Extent(start, end, []))
            covered = extents[-1].end = max(extents[-1].end, end)
            extents[-1].names.append(name)
    return extents


class Layout:
    def __init__(self, blocks: list[tuple[int, int]], slots: dict[str, Slot]) -> None:
        self._blocks = blocks  # start and end, in bytes after the header
        self.slots = slots
        table = json.dumps([blocks, {name: astuple(slot) for name, slot in slots.items()}]).encode()
        self._header = _PREFIX.pack(_MAGIC, len(table)) + table
        self.nbytes = _aligned(len(self._header)) + (blocks[-1][1] if blocks else 0)

    @classmethod
    def of(cls, tensors: Mapping[str, torch.Tensor]) -> "Layout":
        for name, tensor in tensors.items():
            if type(tensor.data) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_quantized:
                raise BadInputError(f'cannot put "{name}" in a region: it is not a plain dense tensor')
        blocks: list[tuple[int, int]] = []
        slots: dict[str, Slot] = {}
        used = 0
        for extent in _extents(tensors):
            start = extent.start - extent.start % max(tensors[name].itemsize for name in extent.names)
            for name in extent.names:
                tensor = tensors[name]
                offset = int(tensor.storage_offset()) - start // tensor.itemsize
                slots[name] = Slot(len(blocks), offset, str(tensor.dtype), tuple(tensor.shape), tensor.stride())
            blocks.append((used, used + _aligned(max(extent.end - start, 1))))
            used = blocks[-1][1]
        return cls(blocks, slots)

    @classmethod
    def read(cls, memory: torch.Tensor, region_name: str) -> "Layout":
        prefix = bytes(memory[: _PREFIX.size].tolist())
        if len(prefix) < _PREFIX.size or not prefix.startswith(_MAGIC):
            raise BadInputError(f'the region "{region_name}" does not hold named tensors')
        length = _PREFIX.unpack(prefix)[1]
        blocks, slots = json.loads(bytes(memory[_PREFIX.size : _PREFIX.size + length].tolist()))
        return cls(
            blocks,
            {
                name: Slot(block, offset, dtype, tuple(shape), tuple(strides))
                for name, (block, offset, dtype, shape, strides) in slots.items()
            },
        )

    def write(self, memory: torch.Tensor) -> None:
        memory[: len(self._header)] = torch.frombuffer(bytearray(self._header), dtype=torch.uint8)

    def views(self, memory: torch.Tensor) -> dict[str, torch.Tensor]:
        body = memory[_aligned(len(self._header)) :]
        # Each block gets a storage of its own, or torch.compile and safetensors would take all tensors for aliases.
        blocks = [from_dlpack(body[start:end]) for start, end in self._blocks]
        return {
            name: blocks[slot.block]
            .view(getattr(torch, slot.dtype.removeprefix("torch.")))
            .as_strided(slot.shape, slot.strides, slot.offset)
            for name, slot in self.slots.items()
        }
