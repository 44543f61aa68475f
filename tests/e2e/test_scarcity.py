"""With too little RAM or disk, or no root, a program with slabs or with regions takes the next route, and says why."""

import pytest
from support.scarcity import NO_PRIVILEGES, ScarceRam, small_disk
from support.server import wait_for
from support.slabs import slab_program

MIB = 1 << 20


@pytest.fixture
def programs(gpu_program):
    """Gives the keys of a program that has that much GPU memory in slabs, in regions, or in neither."""
    kinds = {
        "slabs": lambda mib, **keys: slab_program(mib, **keys),
        "regions": lambda mib, **keys: gpu_program(2, mib, **keys),
        "neither": lambda mib, **keys: gpu_program(mib, slabs=False, **keys),
    }
    return lambda kind, mib=30, **keys: kinds[kind](mib, **({"recovery": ["snapshot"]} | keys))


@pytest.fixture
def ram(fake_host, tmp_path):
    scarce = ScarceRam(tmp_path / "meminfo", 100 * MIB)
    fake_host.wrapper += scarce.wrapper
    return scarce


def reason(server, event):
    return wait_for(lambda: server.events(event), event)[0]["message"]


def is_sound(server):
    answer = server.get()
    return answer.get("weights", answer["birth"]) == answer["birth"] and answer.get("secret") != ""


@pytest.mark.parametrize(
    ("kind", "lack", "cause"),
    [
        ("neither", "RAM", "its checkpoint needs 30.0 MiB of RAM"),
        ("regions", "RAM", "its checkpoint needs 2.0 MiB of RAM"),
        ("slabs", "RAM", "cannot keep the baseline"),
        ("regions", "disk", "is needed"),
        ("slabs", "disk", "is needed"),
        ("regions", "the driver", "cannot checkpoint"),
        ("slabs", "the driver", "cannot checkpoint"),
    ],
)
def test_a_refused_snapshot_does_not_cost_the_warm_instance(
    on_fake_gpus, fake_host, programs, ram, tmp_path, kind, lack, cause
):
    if lack == "the driver":
        (fake_host.faults / "cuCheckpointProcessCheckpoint").write_text("fail 2")
    else:
        fake_host.wrapper += small_disk(tmp_path / "state" / ("snapshots" if lack == "disk" else "parked"))
        ram.leave(100 * MIB if lack == "disk" else MIB)
    hooks = {
        key: [{"command": ["sh", "-c", f'echo "$STOKER_PID" >> {key}.log']}]
        for key in ("before_snapshot", "after_restore")
    }
    server = on_fake_gpus({"app": programs(kind, **hooks)})
    assert is_sound(server) and cause in reason(server, "snapshot_failed")
    assert [int((tmp_path / f"{key}.log").read_text().split()[0]) for key in hooks] == server.pids() * 2
    assert server.kill_worker()["route"] == "cold" and is_sound(server)


def test_a_dump_that_criu_refuses_does_not_cost_the_warm_instance(program, little):
    corked = """
import os, socket, sys
held = socket.socket(type=socket.SOCK_DGRAM)
held.setsockopt(socket.IPPROTO_UDP, 1, 1)  # UDP_CORK, with which CRIU cannot dump it
held.set_inheritable(True)
os.execv(sys.argv[1], sys.argv[1:])
"""
    command = [*little["command"][:2], "-c", corked, *little["command"]]
    server = program(command=command, recovery=["snapshot"], before_snapshot=[{"path": "/before"}])
    assert server.get()["calls"] == ["/before", "/"]
    assert "serving without one" in reason(server, "snapshot_failed")


@pytest.mark.parametrize("kind", ["slabs", "regions", "neither"])
@pytest.mark.usefixtures("ram")
def test_ram_is_needed_only_for_what_the_checkpoint_holds(on_fake_gpus, programs, kind):
    hooks = {"before_snapshot": [{"path": "/shrink"}]} if kind == "neither" else {}
    server = on_fake_gpus({"app": programs(kind, 150, **hooks)})
    server.wait()
    assert server.kill_worker()["route"] == "snapshot"


@pytest.mark.parametrize(("kind", "event"), [("slabs", "snapshot_failed"), ("regions", "regions_not_saved")])
def test_a_disk_with_room_for_the_image_alone_serves_this_supervisor(
    on_fake_gpus, fake_host, programs, tmp_path, kind, event
):
    fake_host.wrapper += small_disk(tmp_path / "state/snapshots", "50m")
    (tmp_path / "weights").write_text("full")
    keys = programs(kind, 120, warmup=[{"path": "/fill/60"}]) if kind == "slabs" else programs(kind, 60)
    server = on_fake_gpus({"app": keys})
    assert "a new supervisor will start cold" in reason(server, event)
    server.wait()
    assert server.kill_worker()["route"] == "snapshot" and is_sound(server)


def test_a_writable_region_that_has_no_room_on_the_host_costs_only_the_saving(
    on_fake_gpus, fake_host, programs, tmp_path
):
    fake_host.wrapper += small_disk(tmp_path / "state/parked")
    server = on_fake_gpus({"app": programs("regions")}, settings={"park_memory": 0})
    assert is_sound(server) and "No space left" in reason(server, "regions_not_saved")
    assert server.kill_worker()["route"] == "snapshot"


@pytest.mark.parametrize("kind", ["slabs", "regions"])
def test_without_root_a_program_has_its_spares(on_fake_gpus, fake_host, programs, kind):
    fake_host.wrapper += NO_PRIVILEGES
    server = on_fake_gpus({"app": programs(kind, recovery=["standby", "parked", "snapshot"])})
    server.wait(standby=1, parked=1)
    assert "without the snapshot route" in reason(server, "route_missing")
    assert server.kill_worker()["route"] == "standby" and is_sound(server)
    server.cli("park", "app")
    assert is_sound(server)


def test_a_park_with_no_room_for_the_slabs_falls_back_to_the_snapshot(on_fake_gpus, fake_host, programs, ram, tmp_path):
    fake_host.wrapper += small_disk(tmp_path / "state/parked")
    server = on_fake_gpus({"app": programs("slabs", 60)})
    birth = server.get("/fill/30")["birth"]
    ram.leave(4 * MIB)
    assert server.ask("park", "app")["instances"] == []
    wait_for(lambda: fake_host.used_mib() == 0, "the slabs to be freed")
    assert server.get()["weights"] == birth and server.worker()["last_recovery"]["repaired_bytes"] > 0
    assert "No space left" in server.log()


@pytest.mark.parametrize("kind", ["slabs", "regions", "neither"])
@pytest.mark.parametrize("lack", ["NVML", "MIG"])
def test_without_nvml_or_on_mig_a_program_runs_by_the_routes_that_remain(on_fake_gpus, fake_host, programs, kind, lack):
    if lack == "NVML":
        (fake_host.faults / "nvmlInit_v2").write_text("fail 9")
    keys = programs(kind, recovery=["standby", "snapshot"], device="cuda:1")
    server = on_fake_gpus({"app": keys}, 2, FAKE_CUDA_MIG=str(int(lack == "MIG")))
    server.wait(standby=1)
    assert server.kill_worker()["route"] == "standby" and is_sound(server)
    server.cli("park", "app")
    assert is_sound(server)
    if lack == "MIG":
        assert "cannot checkpoint on a MIG instance" in reason(server, "route_missing")
    else:
        assert len(server.snapshots()) == 1
