"""A driver that hangs, fails or crashes, with the fake one standing in for the GPU."""

import os
import signal

import pytest
from support.driver import fake_cuda_environment
from support.server import wait_for, write_config

RESTORE = "cuCheckpointProcessRestore"


@pytest.fixture
def faults(tmp_path):
    (tmp_path / "faults").mkdir()
    return tmp_path / "faults"


@pytest.fixture
def server(start, little, faults, tmp_path):
    keys = little | {"device": "cuda:0", "env": {"USE_CUDA": "1"}, "recovery": ["parked"]}
    workers = {"app": keys | {"driver_timeout": "3s"}, "other": keys}
    env = fake_cuda_environment() | {"FAKE_CUDA_FAULTS": str(faults)}
    server = start("run", "-c", write_config(tmp_path / "stoker.toml", workers), env=env)
    for name in workers:
        server.wait(parked=1, name=name)
    return server


def test_a_call_that_never_returns_costs_a_route_and_delays_no_other_worker(server, faults):
    (spare,) = server.pids("standby", "parked", "app")
    (faults / RESTORE).write_text(f"hang {spare}")
    (active,) = server.pids(name="app")
    os.kill(active, signal.SIGKILL)
    wait_for((faults / f"{RESTORE}.reached").exists, "the call")

    assert server.kill_worker(name="other")["route"] == "parked"
    recovery = server.recovery_from(active)
    assert recovery["route"] == "cold" and "3 s" in recovery["skipped"]["parked"]
    assert [event["worker"] for event in server.events("recovery")] == ["other", "app"]


@pytest.mark.parametrize("fault", ["crash", "fail 2"])
def test_a_call_that_fails_costs_a_route_once(server, faults, fault):
    (spare,) = server.pids("standby", "parked", "app")
    (faults / RESTORE).write_text(f"{fault} {spare}")
    assert server.kill_worker(name="app")["route"] == "cold"
    server.wait(parked=1, name="app", without=[spare])
    assert server.kill_worker(name="app")["route"] == "parked"


def test_dead_helpers_are_replaced(server):
    helpers = server.driver_helpers()
    assert helpers
    for helper in helpers:
        helper.kill()
    assert server.kill_worker(name="app")["route"] == "parked"


def test_an_old_driver_leaves_standby_and_cold(program):
    server = program(device="cuda:0", standby=1, parked=1, options={"env": fake_cuda_environment("before_570")})
    server.wait(standby=1)
    assert server.kill_worker()["route"] == "standby"
    (event,) = server.events("route_missing")
    assert all(word in event["message"] for word in ("parked", "snapshot", "570"))


def test_a_gpu_snapshot_says_why_it_cannot_run_on_a_host_without_one(program):
    server = program(device="cuda:0", options={"env": fake_cuda_environment()})
    server.wait()
    (snapshot,) = server.snapshots()
    inspect = ["snapshot", "inspect", snapshot["id"]]
    assert "absent" not in server.cli(*inspect, env=os.environ | fake_cuda_environment()).stdout
    assert "absent" in server.cli(*inspect, env=os.environ | fake_cuda_environment() | {"FAKE_CUDA_GPUS": "0"}).stdout


@pytest.mark.parametrize(
    ("command", "failure"),
    [(["restart"], "cannot restart app: "), (["snapshot", "create"], "cannot take a snapshot of app: ")],
)
def test_a_command_that_the_driver_fails_says_what_failed_on_which_worker(
    on_fake_gpus, fake_host, gpu_program, command, failure
):
    server = on_fake_gpus({"app": gpu_program()})
    serving = server.wait()
    (fake_host.faults / "cuInit").write_text("fail 999")
    (fake_host.faults / RESTORE).write_text("crash")
    assert server.cli(*command, "app", expect=1).stderr.startswith(f"stoker: {failure}")
    assert server.pids() == [serving]
