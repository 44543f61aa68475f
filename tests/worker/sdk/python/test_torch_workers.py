"""Two PyTorch processes that share regions, through a snapshot."""

import pytest
from support.driver import DriverShell
from support.puppet import PuppetError
from support.stand_in import StandIn

SETUP = """
import torch, stoker.torch

def make_model(width=256, tied=True):
    torch.manual_seed(1)
    model = torch.nn.Sequential(
        torch.nn.Embedding(32768, width), torch.nn.LayerNorm(width), torch.nn.Linear(width, 32768, bias=False)
    )
    if tied:
        model[2].weight = model[0].weight
    model.register_buffer("scale", torch.rand(1), persistent=False)
    return model.requires_grad_(False)

def skeleton(**options):
    with torch.device("meta"):
        return make_model(**options)

def answer(model):
    return (model(torch.tensor([5], device=device)) * model.scale)[0, :8].tolist()

def must_not_load():
    raise AssertionError("the weights were loaded")
"""


def share_a_module(first, second, device):
    expected = first.run("model = make_model().to(device); answer(model)")
    second.begin("model = stoker.torch.move_module('weights', skeleton(), device=device); answer(model)")
    if device == "cuda":
        before = first.run("torch.cuda.memory_reserved()")
    assert first.run("answer(stoker.torch.move_module('weights', model))") == expected
    if device == "cuda":
        assert first.run("torch.cuda.memory_reserved()") <= before - 32768 * 256 * 4
    assert second.finish() == expected
    assert second.run("model[0].weight is model[2].weight and type(model[0].weight) is torch.nn.Parameter")


def refuse_other_modules(first, second):
    for name, message, options in [
        ("narrow", r'"0.weight" is \(32768, 8\) of torch.float32 here, and \(32768, 4\)', "width=8, tied=False"),
        ("untied", '"0.weight" and "2.weight" are tied here, and not in the region', "width=4"),
    ]:
        first.run(f"stoker.torch.move_module({name!r}, make_model(4, tied=False), device=device); None")
        with pytest.raises(PuppetError, match=message):
            second.run(f"stoker.torch.move_module({name!r}, skeleton({options}), device=device, load=must_not_load)")


def share_tensors(first, second):
    first.run("stoker.torch.move_tensors('named', {'a': torch.arange(3), 'b': torch.ones(1).half()}, device=device)")
    named = second.run("{k: t.tolist() for k, t in stoker.torch.open_tensors('named', device=device).items()}")
    assert named == {"a": [0, 1, 2], "b": [1.0]}
    first.run("kv = stoker.torch.zeros('kv', (2, 8), dtype=torch.float32, device=device); kv[1] = 3; kv.sum().item()")
    second.run("kv = stoker.torch.open_tensor('kv', (-1, 8), dtype=torch.float32, device=device, writable=True)")
    assert second.run("kv.tolist()") == [[0] * 8, [3] * 8]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_shared_weights_and_graphs_survive_a_snapshot(device):
    with StandIn() as supervisor, DriverShell({}) as driver:
        first, second = supervisor.worker(), supervisor.worker()
        for worker in first, second:
            worker.begin(f"device = {device!r}\n{SETUP}")
        for worker in first, second:
            worker.finish()
        share_a_module(first, second, device)
        refuse_other_modules(first, second)
        share_tensors(first, second)

        first.run("token = torch.tensor([5], device=device)\ndef step(): kv[0] = model(token)[0, :8] + kv[1]\nstep()")
        if device == "cuda":
            first.run("graph = torch.cuda.CUDAGraph()\nwith torch.cuda.graph(graph): step()\nstep = graph.replay")
        before = first.run("kv[0].tolist()")
        first.run("stoker.warm()")
        first.link.expect("Warm")
        first.link.detach()
        on_gpu = [first] if device == "cuda" else []
        driver.on("checkpoint", *on_gpu)
        second.run("kv[1] += 10; kv.sum().item()")
        driver.on("restore", *on_gpu)
        first.link.attach()
        first.run("step(); kv.sum().item()")
        assert second.run("kv[0].tolist()") == pytest.approx([value + 10 for value in before], rel=1e-5)
