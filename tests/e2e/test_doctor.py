"""`stoker doctor`, on this host and on lesser ones."""

import json
import os
import subprocess

import pytest
from support.driver import fake_cuda_environment
from support.paths import STOKER
from support.server import stoker

ALL_ROUTES = ["standby", "parked", "snapshot", "cold"]
NO_GPUS = fake_cuda_environment() | {"FAKE_CUDA_GPUS": "0"}


@pytest.fixture
def doctor(tmp_path):
    """Gives the checks by name, and the routes that are available."""
    home = tmp_path / "home"
    home.mkdir()

    def doctor(env, wrapper=()):
        command = [*wrapper, STOKER, "doctor", "--json", "--state-dir", home / "new/state"]
        report = json.loads(subprocess.run(command, env=os.environ | env, stdout=subprocess.PIPE, check=True).stdout)
        assert not list(home.iterdir())
        assert all(route["available"] or (route["reason"] and route["fix"]) for route in report["routes"])
        checks = {check["name"]: check for check in report["checks"]}
        return checks, [route["route"] for route in report["routes"] if route["available"]]

    return doctor


@pytest.mark.parametrize("env", [fake_cuda_environment(), pytest.param({}, marks=pytest.mark.gpu)])
def test_a_full_host_has_every_route(doctor, env):
    checks, routes = doctor(env)
    assert routes == ALL_ROUTES, checks
    assert all(checks[name]["ok"] for name in ["gpus", "checkpoint", "privileges", "criu", "gpu_snapshot"])


def test_no_privileges_cost_the_snapshot_route_alone(doctor):
    checks, routes = doctor(fake_cuda_environment(), ["setpriv", "--bounding-set=-all", "--inh-caps=-all"])
    assert routes == ["standby", "parked", "cold"]
    assert checks["checkpoint"]["ok"] and "root" in checks["privileges"]["fix"]


def test_a_missing_criu_is_named(doctor):
    checks, routes = doctor(NO_GPUS | {"STOKER_CRIU": "/nonexistent/criu"})
    assert routes == ["standby", "parked", "cold"]
    assert not checks["gpus"]["ok"] and "STOKER_CRIU" in checks["criu"]["fix"]


def test_a_criu_that_passes_its_own_check_is_still_tried(doctor, tmp_path):
    criu = tmp_path / "criu"
    criu.write_text('#!/bin/sh\necho "Version: 4.2" >&2\ntest "$1" = check\n')
    criu.chmod(0o755)
    checks, routes = doctor(NO_GPUS | {"STOKER_CRIU": str(criu)})
    assert "snapshot" not in routes and "CRIU failed" in checks["criu"]["detail"]


def test_a_check_that_is_cut_short_asks_for_another_try(doctor, tmp_path):
    criu = tmp_path / "criu"
    criu.write_text("#!/bin/sh\nkill -9 $$\n")
    criu.chmod(0o755)
    checks, _ = doctor(NO_GPUS | {"STOKER_CRIU": str(criu)})
    assert checks["criu"]["fix"].startswith("try again"), checks["criu"]


def test_an_old_driver_costs_two_routes(doctor):
    checks, routes = doctor(fake_cuda_environment("before_570"))
    assert routes == ["standby", "cold"]
    assert "570" in checks["checkpoint"]["fix"]


@pytest.mark.parametrize("call", ["cuCheckpointProcessRestore", "cuMemCreate"])
def test_a_driver_that_has_the_calls_is_still_tried(doctor, tmp_path, call):
    (tmp_path / call).write_text("fail 801")
    checks, routes = doctor(fake_cuda_environment() | {"FAKE_CUDA_FAULTS": str(tmp_path)})
    assert routes == ["standby", "cold"]
    assert "801" in checks["checkpoint"]["detail"]


def test_without_a_state_folder_nothing_can_run(tmp_path):
    (tmp_path / "file").touch()
    report = stoker("doctor", "--state-dir", tmp_path / "file/state", env=os.environ | NO_GPUS, expect=1).stdout
    assert "Not a directory" in report and report.count("not available: choose another with --state-dir") == 4
