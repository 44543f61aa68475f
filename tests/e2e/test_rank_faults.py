"""Workers on 2, 4 and 8 fake GPUs: a failure on each GPU at each step, and two workers that want the same GPUs."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.ranks import RANK_MIB, expect_used, has_route, ranks_program, ring
from support.server import wait_for

SIZES = [2, pytest.param(4, marks=pytest.mark.slow), pytest.param(8, marks=pytest.mark.slow)]
RANK, COPIER, HELPER = "python", "stoker-copier", "stoker-driver"

# For each operation, its steps: a call of the driver's, who makes it, and what befalls it.
STEPS = {
    "recovery": [
        ("cuMemImportFromShareableHandle", COPIER, "fail 999"),
        ("cuMemcpy", COPIER, "crash"),
        ("cuCheckpointProcessRestore", HELPER, "fail 2"),
        ("cuCheckpointProcessUnlock", HELPER, "crash"),
        ("cuMemImportFromShareableHandle", RANK, "fail 999"),
        ("cuMemSetAccess", RANK, "crash"),
        ("cuMemcpy", RANK, "fail 719"),  # in the canary
    ],
    "park": [
        ("cuMemUnmap", RANK, "fail 999"),
        ("cuMemcpy", COPIER, "fail 999"),
        ("cuCheckpointProcessLock", HELPER, "fail 600"),
        ("cuCheckpointProcessCheckpoint", HELPER, "fail 2"),
    ],
    "wake": [("cuMemCreate", COPIER, "fail 2"), ("cuCheckpointProcessRestore", HELPER, "fail 2")],
    "migration": [("cuMemCreate", COPIER, "fail 2"), ("cuMemMap", RANK, "fail 999")],
    "snapshot": [("cuMemExportToShareableHandle", RANK, "crash"), ("cuCheckpointProcessCheckpoint", HELPER, "crash")],
}


def carry_out(server, operation, arm):
    if operation == "wake":
        server.cli("park", "app")
    arm()
    if operation == "recovery":
        server.kill_worker()
    elif operation == "migration":
        devices = server.worker()["device"].split(",")
        server.cli("migrate", "app", "--to", ",".join(devices[1:] + devices[:1]), expect=None)
    elif operation == "snapshot":
        server.cli("snapshot", "create", "app", expect=1)
    else:
        server.cli(operation, "app")


def expect_nothing_left(server, fake_host, mib):
    for worker in server.states():
        server.cli("stop", worker)
    expect_used(fake_host, mib)
    wait_for(lambda: {each.name() for each in server.descendants()} <= {HELPER}, "every other process to end")


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("operation", STEPS)
@pytest.mark.parametrize("gpus", SIZES)
def test_a_failure_on_any_gpu_at_any_step_costs_only_time(on_fake_gpus, fake_host, gpus, operation):
    server = on_fake_gpus({"app": ranks_program(gpus)}, gpus)
    server.http.headers["Connection"] = "close"  # so that no connection is left among the descriptors
    once = fake_host.faults / "once"
    server.wait()
    server.cli("stop", "app")
    descriptors = server.descriptors()
    server.cli("start", "app")
    for call, program, action in STEPS[operation]:
        for gpu in range(gpus):
            wait_for(lambda: has_route(server, "snapshot") and server.wait(), "a snapshot")
            server.wait()
            carry_out(server, operation, lambda: once.write_text(f"{call} {gpu} {program} {action}"))  # noqa: B023
            assert not once.exists(), f"{program} never called {call} about GPU {gpu}"
            assert sorted(ring(server, f"after-{gpu}")["gpus"]) == list(range(gpus))
    expect_used(fake_host, [RANK_MIB] * gpus)
    expect_nothing_left(server, fake_host, [0] * gpus)
    wait_for(lambda: server.descriptors() <= descriptors, "the descriptors to be closed")


@pytest.mark.timeout(900)
@pytest.mark.parametrize("gpus", SIZES)
def test_two_workers_that_want_the_same_gpus_in_opposite_orders_take_turns(on_fake_gpus, fake_host, gpus):
    taken = [768 - RANK_MIB - 4] * gpus
    fake_host.take(*taken)
    orders = {"a": list(range(gpus)), "b": list(reversed(range(gpus)))}
    workers = {name: ranks_program(gpus, devices=order, path_prefix=f"/{name}") for name, order in orders.items()}
    server = on_fake_gpus({name: keys | {"hold_timeout": "5m"} for name, keys in workers.items()}, gpus)

    def ask(name):
        return ring(server, name, f"/{name}")["gpus"]

    for turn in range(6):
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(ask, orders)) == list(orders.values())
        if turn == 2:
            (fake_host.faults / "once").write_text(f"cuCheckpointProcessRestore {gpus - 1} {HELPER} fail 2")
        if turn == 4:
            os.kill(wait_for(lambda: server.pids(name="a") + server.pids(name="b"), "a replica")[0], signal.SIGKILL)
            wait_for(lambda: server.events("death"), "the death")
    assert (fake_host.faults / "once.reached").exists()
    assert all(server.worker(name)["wakes"] >= 2 for name in orders)
    expect_nothing_left(server, fake_host, taken)


def test_nobody_is_parked_for_a_worker_that_cannot_have_all_its_gpus(on_fake_gpus, fake_host):
    server = on_fake_gpus(
        {
            "wide": ranks_program(hold_timeout="1s"),
            "narrow": ranks_program(1, device="cuda:0", env={"NCCL_MULTI_RANK_GPU_ENABLE": "1"}),
        },
        2,
    )
    server.wait(name="wide")
    narrow = server.wait(name="narrow")
    server.cli("park", "wide")
    fake_host.take(768 - RANK_MIB - 4, 764)
    assert "on cuda:1" in server.cli("wake", "wide", expect=1).stderr
    assert server.pids(name="narrow") == [narrow]
    expect_used(fake_host, [768 - 4, 764])
    fake_host.take(768 - RANK_MIB - 4, 0)
    server.cli("wake", "wide")
    assert server.states() == {"wide": "ready", "narrow": "parked"}
