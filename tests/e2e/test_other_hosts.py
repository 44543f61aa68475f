"""Snapshots that travel: in an archive to another host, and through a store that supervisors share."""

import os

import pytest
from support.driver import FakeHost
from support.models import seeded_model
from support.server import stoker, wait_for, write_config


@pytest.mark.parametrize("gpus", [1, 4])
def test_an_export_with_regions_runs_on_another_hosts_gpu(start, on_fake_gpus, gpu_program, tmp_path, gpus):
    first = on_fake_gpus({"app": gpu_program(8, 20)}, gpus)
    before = first.get()
    (snapshot,) = first.snapshots()
    first.cli("snapshot", "export", snapshot["id"], tmp_path / "app.tar.zst", "--regions")
    first.close()

    host = FakeHost(tmp_path / "other-faults")
    host.env |= {"FAKE_CUDA_HOST": "1", "FAKE_CUDA_GPUS": str(gpus)}
    state = tmp_path / "other"
    stoker("snapshot", "import", tmp_path / "app.tar.zst", "--state-dir", state, env=os.environ | host.env)
    config = write_config(tmp_path / "other.toml", {"app": gpu_program(8, 20, device=f"cuda:{gpus - 1}")})
    second = start("run", "-c", config, state=state, env=host.env)
    assert second.get() == before | {"gpu": host.uuid(gpus - 1), "count": 2}
    assert second.worker()["last_recovery"]["snapshot"] == snapshot["id"]


def test_a_host_with_fewer_gpus_says_why_it_cannot_run_a_snapshot(on_fake_gpus, fake_host, gpu_program):
    server = on_fake_gpus({"app": gpu_program()}, 4)
    server.wait()
    (snapshot,) = server.snapshots()
    fewer = os.environ | fake_host.env | {"FAKE_CUDA_HOST": "1", "FAKE_CUDA_GPUS": "2"}
    assert "had 4 GPUs" in server.cli("snapshot", "inspect", snapshot["id"], env=fewer).stdout


def test_of_supervisors_that_share_a_store_one_warms_up_and_the_others_restore(start, little, tmp_path):
    # The program cannot get ready until all three are waiting for it.
    script = 'until [ -e go ]; do sleep 0.01; done; exec "$@"'
    keys = little | {"command": ["sh", "-c", script, "sh", *little["command"]]}
    config = write_config(tmp_path / "stoker.toml", {"app": keys})
    env = {"STOKER_SNAPSHOT_DIR": str(tmp_path / "shared")}
    servers = [start("run", "-c", config, state=tmp_path / f"node{i}", env=env) for i in range(3)]
    wait_for(lambda: sum("waiting for its snapshot" in server.log() for server in servers) == 2, "two to wait")
    (tmp_path / "go").touch()
    assert len({server.get()["birth"] for server in servers}) == 1
    assert sorted(server.worker()["last_recovery"]["route"] for server in servers) == ["cold", "snapshot", "snapshot"]


def test_keep_snapshots_bounds_the_store(start, tmp_path):
    workers = {"chat": {"model": seeded_model(), "device": "cpu", "threads": 1}}
    server = start("run", "-c", write_config(tmp_path / "stoker.toml", workers, keep_snapshots=2))
    made = [server.ask("snapshot", "create", "chat")["id"] for _ in range(2)]
    wait_for(lambda: [snapshot["id"] for snapshot in server.snapshots()] == made[::-1], "the oldest to go")
