"""PyTorch tensors and modules in regions.

Their addresses never change, so CUDA graphs captured afterwards stay valid through snapshots. Writing to a read-only
region is a segmentation fault on the CPU and an illegal address on a GPU.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch.utils.dlpack import from_dlpack

from stoker._layout import Layout, Slot
from stoker._native import BadInputError
from stoker._region import Region
from stoker._snapshots import before_snapshot

__all__ = ["move_module", "move_tensors", "open_tensor", "open_tensors", "zeros"]

Device = torch.device | str
Tensors = Mapping[str, torch.Tensor]
Module = TypeVar("Module", bound=torch.nn.Module)

# What the caching allocator holds for later would be saved in every snapshot.
before_snapshot(torch.cuda.empty_cache)


def zeros(name: str, shape: Sequence[int], *, dtype: torch.dtype, device: Device) -> torch.Tensor:
    """A writable tensor that is the whole of a region. It is zeroed only if the region is new."""
    region, memory = _open(name, math.prod(shape) * dtype.itemsize, device, writable=True)
    if region.must_fill:
        memory.zero_()
        region.commit()
    return _shaped(region, memory, shape, dtype)


def open_tensor(
    name: str, shape: Sequence[int], *, dtype: torch.dtype, device: Device, writable: bool = False
) -> torch.Tensor:
    """Waits for another process's region, and gives the whole of it as a tensor. One size may be -1."""
    region, memory = _open(name, None, device, writable)
    return _shaped(region, memory, shape, dtype)


def open_tensors(name: str, *, device: Device, writable: bool = False) -> dict[str, torch.Tensor]:
    """Waits for a region that `move_tensors` or `move_module` has filled, and gives its tensors by name."""
    _, memory = _open(name, None, device, writable)
    return Layout.read(memory, name).views(memory)


def move_tensors(
    name: str,
    tensors: Tensors,
    *,
    device: Device | None = None,
    writable: bool = False,
    load: Callable[[], Tensors] | None = None,
) -> None:
    """Moves tensors into one region, in place, and frees their old memory. Those that shared memory still do.

    If the region exists, they take on its values instead. So they may be on the meta device: `load` is called only if
    this process must fill the region, and without it the call waits for another to do so. The default `device` is the
    one that the tensors are on.
    """
    layout = Layout.of(tensors)
    can_fill = load is not None or not any(tensor.is_meta for tensor in tensors.values())
    region, memory = _open(name, layout.nbytes if can_fill else None, device or _device_of(name, tensors), writable)
    if region.must_fill:
        layout.write(memory)
        _fill(name, layout, memory, tensors if load is None else load())
        region.commit()
    else:
        layout = Layout.read(memory, name)
        _require_match(name, layout, tensors)
        _require_ties(name, layout, tensors)
    for key, view in layout.views(memory).items():
        _rebind(tensors[key], view)
    torch.cuda.empty_cache()


def move_module(
    name: str,
    module: Module,
    *,
    device: Device | None = None,
    writable: bool = False,
    load: Callable[[], torch.nn.Module] | None = None,
) -> Module:
    """`move_tensors` for all the parameters and buffers of `module`, which is returned. Tied weights stay tied."""
    load_tensors = None if load is None else lambda: _tensors_of(load())
    move_tensors(name, _tensors_of(module), device=device, writable=writable, load=load_tensors)
    return module


def _open(name: str, nbytes: int | None, device: Device, writable: bool) -> tuple[Region, torch.Tensor]:
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    region = Region(name, nbytes, device=str(device), writable=writable)
    return region, from_dlpack(region)


def _shaped(region: Region, memory: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    try:
        return memory.view(dtype).view(tuple(shape)).detach()
    except RuntimeError:
        raise BadInputError(
            f'the region "{region.name}" has {region.nbytes} bytes, which is not {tuple(shape)} of {dtype}'
        ) from None


def _tensors_of(module: torch.nn.Module) -> Tensors:
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def _device_of(name: str, tensors: Tensors) -> torch.device:
    devices = {tensor.device for tensor in tensors.values()}
    if len(devices) != 1 or torch.device("meta") in devices:
        raise BadInputError(f'the region "{name}" needs a `device`: its tensors are on {sorted(map(str, devices))}')
    return devices.pop()


def _require_match(name: str, layout: Layout, tensors: Tensors) -> None:
    held = {key: f"{slot.shape} of {slot.dtype}" for key, slot in layout.slots.items()}
    given = {key: f"{tuple(tensor.shape)} of {tensor.dtype}" for key, tensor in tensors.items()}
    for key in held | given:
        if held.get(key) != given.get(key):
            raise BadInputError(
                f'"{key}" is {given.get(key, "missing")} here, and {held.get(key, "missing")} in the region "{name}"'
            )


def _require_ties(name: str, layout: Layout, tensors: Tensors) -> None:
    first_keys: dict[int, str] = {}
    for key, tensor in tensors.items():
        first = first_keys.setdefault(id(tensor), key)
        if layout.slots[first] != layout.slots[key]:
            raise BadInputError(f'"{first}" and "{key}" are tied here, and not in the region "{name}"')


@torch.no_grad()
def _fill(name: str, layout: Layout, memory: torch.Tensor, sources: Tensors) -> None:
    _require_match(name, layout, sources)
    first_keys: dict[Slot, str] = {}
    for key, view in layout.views(memory).items():
        source = sources[key]
        first = first_keys.setdefault(layout.slots[key], key)
        if first == key:
            # An expanded dimension repeats one element, and copy_ refuses to write it many times.
            distinct = tuple(slice(None if stride else 1) for stride in view.stride())
            view[distinct].copy_(source[distinct])
        elif source.data_ptr() != sources[first].data_ptr() and not torch.equal(source, sources[first]):
            raise BadInputError(f'"{first}" and "{key}" are tied, and were loaded with different values')


def _rebind(tensor: torch.Tensor, view: torch.Tensor) -> None:
    if not tensor.is_meta:
        tensor.data = view
        return
    # A meta tensor cannot be given data, only exchanged.
    real = view.detach().requires_grad_(tensor.requires_grad)
    real.__class__ = type(tensor)
    real.__dict__.update(tensor.__dict__)
    torch.utils.swap_tensors(tensor, real)  # type: ignore[no-untyped-call]
