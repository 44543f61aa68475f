"""stoker.torch within one process, outside Stoker."""

import copy
import itertools
import random
import sys

import pytest
from support.stand_in import PYTHON_PATH

NAMES = (f"region-{number}" for number in itertools.count())


@pytest.fixture(scope="module", autouse=True)
def _import_late():
    """Importing torch takes seconds, which a run that selects other tests should not pay."""
    global stoker, torch
    sys.path.insert(0, str(PYTHON_PATH))
    import stoker.torch
    import torch


def random_view(rng, storages):
    dtype = rng.choice([torch.uint8, torch.int16, torch.int32, torch.int64])
    flat = rng.choice(storages).view(dtype)
    start = rng.randrange(len(flat) - 24)
    block = flat[start : start + 24].view(4, 6)
    return rng.choice([block, block.T, block[:, ::2], block[1].expand(3, 6), block[2, 3], block[:0]]).detach()


@pytest.mark.parametrize("seed", range(20))
def test_tensors_keep_their_values_and_alias_as_before(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    storages = [torch.randint(256, (512,), dtype=torch.uint8) for _ in range(2)]
    unmoved = {str(number): random_view(rng, storages) for number in range(8)}
    moved = {name: tensor.detach() for name, tensor in unmoved.items()}
    stoker.torch.move_tensors(next(NAMES), moved, writable=True)
    for written in unmoved:
        if unmoved[written].numel():
            assert moved[written].data_ptr() != unmoved[written].data_ptr()
        for tensors in unmoved, moved:
            tensors[written].fill_(int(written))
        assert all(torch.equal(moved[name], unmoved[name]) for name in unmoved)


def test_a_moved_module_keeps_its_parameters_and_can_be_trained():
    model = torch.nn.Linear(4, 2)
    twin, weight = copy.deepcopy(model), model.weight
    old_storage = torch.multiprocessing.reductions.StorageWeakRef(weight.untyped_storage())
    stoker.torch.move_module(next(NAMES), model, writable=True)
    assert model.weight is weight and old_storage.expired()
    assert weight.untyped_storage().data_ptr() != model.bias.untyped_storage().data_ptr()
    for module in model, twin:
        module(torch.ones(4)).sum().backward()
        module.weight.data -= module.weight.grad
    assert torch.equal(model.weight, twin.weight)


def test_a_skeleton_is_filled_by_load():
    loaded = torch.nn.BatchNorm1d(3)
    loaded.running_mean += 5
    model = torch.nn.BatchNorm1d(3, device="meta")
    model.weight.marked = True
    stoker.torch.move_module(next(NAMES), model, device="cpu", load=lambda: loaded)
    assert torch.equal(model.eval()(torch.ones(2, 3)), loaded.eval()(torch.ones(2, 3)))
    assert isinstance(model.weight, torch.nn.Parameter) and model.weight.requires_grad and model.weight.marked


def test_what_cannot_be_moved_is_named():
    tied = torch.empty(2, device="meta")
    untied = {"a": torch.zeros(2), "b": torch.ones(2)}
    for tensors, options, message in [
        ({"a": torch.eye(2).to_sparse()}, {}, '"a" in a region: it is not a plain dense tensor'),
        ({"a": tied}, {"load": dict}, "needs a `device`"),
        ({"a": tied}, {"device": "cpu"}, "outside Stoker no other process can create it"),
        ({"a": tied}, {"device": "cpu", "load": dict}, '"a" is missing here, and .2,. of torch.float32 in the region'),
        ({"a": tied, "b": tied}, {"device": "cpu", "load": lambda: untied}, "loaded with different values"),
    ]:
        with pytest.raises(stoker.BadInputError, match=message):
            stoker.torch.move_tensors(next(NAMES), tensors, **options)


def test_dlpack_gives_the_region_itself_and_says_when_it_is_read_only():
    import numpy

    region = stoker.Region(next(NAMES), 5)
    numpy.from_dlpack(region)[:] = range(5)
    region.commit()
    assert not numpy.from_dlpack(region).flags.writeable
    for tensor in torch.from_dlpack(region), torch.from_dlpack(region.__dlpack__()):
        assert tensor.data_ptr() == region.address and tensor.tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(BufferError):
        region.__dlpack__(copy=True)
