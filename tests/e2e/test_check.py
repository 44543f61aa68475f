"""`stoker check`."""

import json
import os
import select
import socket

import pytest
from support.driver import fake_cuda_environment
from support.models import seeded_model
from support.server import stoker, wait_for, write_config


@pytest.fixture
def check(tmp_path):
    def check(keys, *flags, env=None, expect=0):
        config = write_config(tmp_path / "checked.toml", {"chat": {"device": "cpu"} | keys})
        arguments = ["check", "-c", config, "--state-dir", tmp_path / "state", *flags]
        return stoker(*arguments, env=os.environ | (env or {}), expect=expect)

    return check


def plan_in(result):
    (plan,) = json.loads(result.stdout)["workers"]
    return plan | {route["route"]: route for route in plan["routes"]}


def test_costs_are_in_words_until_there_is_a_snapshot(check, engine, tmp_path):
    keys = {"model": seeded_model(), "standby": 1}
    assert "costs RAM for one process, without the weights" in check(keys).stdout
    assert not (tmp_path / "state").exists()

    server = engine()
    server.wait()
    (snapshot,) = server.snapshots()
    plan = plan_in(check(keys, "--json"))
    assert (plan["path"], plan["costs_from"]) == (str(seeded_model()), snapshot["id"])
    assert plan["snapshot"]["cost"] == {"gpu_bytes": 0, "ram_bytes": 0, "disk_bytes": snapshot["bytes"]}
    assert plan["standby"]["available"] and plan["standby"]["cost"]["ram_bytes"] > 0
    assert not plan["parked"]["available"] and "parked = 1" in plan["parked"]["reason"]


def test_a_hub_model_is_not_downloaded(check, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        env = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
        assert "the first start must download it" in check({"model": "some/model"}, env=env).stdout
        assert not select.select([hub], [], [], 0)[0]


def test_an_old_driver_costs_the_routes_that_checkpoint(check):
    keys = {"command": ["sh"], "device": "auto", "standby": 1, "parked": 1}
    plan = plan_in(check(keys, "--json", env=fake_cuda_environment("before_570")))
    assert plan["device"] == "cuda:0"
    assert [route["route"] for route in plan["routes"] if route["available"]] == ["standby", "cold"]
    assert "570" in plan["snapshot"]["reason"]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"modle": "x"}, 'did you mean "model"'),
        ({"model": "./absent"}, "absent"),
        ({"command": ["no-such-program"]}, "no-such-program"),
        ({"command": ["./checked.toml"]}, "Permission denied"),
        ({"command": ["sh"], "cwd": "absent"}, "not a folder"),
        ({"command": ["sh"], "depends_on_files": ["absent"]}, "does not exist"),
        ({"command": ["sh"], "device": "cuda:7"}, "no device cuda:7"),
    ],
)
def test_what_could_not_start_is_named(check, keys, cause):
    (line,) = check(keys, env=fake_cuda_environment(), expect=2).stderr.splitlines()
    assert cause in line


def test_a_standby_that_would_not_fit_is_skipped(on_fake_gpus, fake_host, gpu_program, tmp_path):
    server = on_fake_gpus({"app": gpu_program(600, standby=1, slabs=False)})
    assert "needs 600.0 MiB" in wait_for(lambda: server.events("spare_failed"), "the refusal")[0]["message"]
    plan = plan_in(server.cli("check", "-c", tmp_path / "stoker.toml", "--json", env=os.environ | fake_host.env))
    assert "needs 1.2 GiB, and the GPU has 1.0 GiB" in plan["standby"]["reason"]
