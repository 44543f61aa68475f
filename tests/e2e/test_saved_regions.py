"""The regions of a program that uses the worker library, beside its snapshots and its spares."""

from pathlib import Path

import pytest
from support.server import wait_for, write_config

MIB = 1 << 20
EXERCISE = {"warmup": [{"path": "/warm"}], "canary": {"path": "/canary", "pointer": "/secret"}}


@pytest.fixture(params=["cpu", "fake", pytest.param("real", marks=pytest.mark.gpu)])
def with_regions(request, on_fake_gpus, gpu_program, start, tmp_path):
    """Starts a supervisor with a program that has regions, and these keys."""

    def with_regions(**own):
        workers = {"app": gpu_program(2, 20, device="cpu" if request.param == "cpu" else "cuda:0", **own)}
        if request.param == "fake":
            return on_fake_gpus(workers)
        return start("run", "-c", write_config(tmp_path / "stoker.toml", workers))

    return with_regions


def once_saved(server):
    """The newest snapshot."""
    wait_for(lambda: all(each["region_bytes"] for each in server.snapshots()[:1]), "the regions' files")
    return server.snapshots()[0]


def first_route(server):
    server.wait()
    return server.worker()["last_recovery"]["route"]


def test_a_new_supervisor_and_an_import_restore_the_regions_as_they_were_when_warm(with_regions, tmp_path):
    first = with_regions(warmup=EXERCISE["warmup"])
    answer, snapshot = first.get(), once_saved(first)
    files = list(Path(snapshot["path"], "regions").glob("*.bin"))
    assert len(files) == 2 and sum(file.stat().st_blocks * 512 for file in files) < 3 * MIB  # zeros take no room
    first.close()
    for imported in (False, True):
        if imported:
            first.cli("snapshot", "export", snapshot["id"], tmp_path / "export")
            first.cli("snapshot", "rm", snapshot["id"])
            first.cli("snapshot", "import", tmp_path / "export")
        later = with_regions(warmup=EXERCISE["warmup"])
        assert (later.get(), first_route(later)) == (answer, "snapshot")
        later.close()


def test_a_later_snapshot_holds_no_clients_writes_and_depends_on_what_filled_the_regions(with_regions, tmp_path):
    (tmp_path / "weights").write_text("old")
    first = with_regions()
    assert [first.get()["count"] for _ in range(3)] == [1, 2, 3]
    automatic = once_saved(first)
    made = first.ask("snapshot", "create", "app")  # by a process that never opens the weights
    assert once_saved(first)["id"] == made["id"]
    first.close()
    first.cli("snapshot", "rm", automatic["id"])

    second = with_regions()
    assert (second.get()["count"], second.get()["secret"], first_route(second)) == (1, "old", "snapshot")
    second.close()
    (tmp_path / "weights").write_text("new")
    assert with_regions().get()["secret"] == "new"


@pytest.mark.parametrize(("spare", "source"), [("standby", "cold"), ("standby", "snapshot"), ("parked", "cold")])
def test_a_spare_warms_up_in_regions_of_its_own_and_takes_over_the_real_ones(with_regions, spare, source):
    server = with_regions(recovery=["snapshot"] if source == "snapshot" else ["cold"], **EXERCISE)
    count = server.get()["count"]
    config = server.state.parent / "stoker.toml"
    config.write_text(config.read_text().replace("recovery = [", f'{spare} = 1\nrecovery = ["{spare}", '))
    server.cli("reload")
    server.wait(**{spare: 1})
    assert server.get()["count"] == count + 1
    assert server.kill_worker()["route"] == spare
    server.wait(**{spare: 1})
    assert server.get()["count"] == count + (2 if spare == "standby" else 3)  # a parked one runs the canary then


def test_a_donor_warms_up_in_regions_of_its_own(with_regions):
    server = with_regions(**EXERCISE)
    count = server.get()["count"]
    server.cli("snapshot", "create", "app")
    assert server.get()["count"] == count + 1


@pytest.mark.parametrize("damage", ["a byte", "cut short", "missing"])
def test_damaged_regions_are_never_served_from_and_are_saved_anew(on_fake_gpus, gpu_program, tmp_path, damage):
    workers = {"app": gpu_program(2, 20)}
    first = on_fake_gpus(workers)
    birth, snapshot = first.get()["birth"], once_saved(first)
    first.close()
    folder = Path(snapshot["path"], "regions")
    if damage == "missing":  # as in every snapshot that Stoker 0.1.0 took
        folder.rename(tmp_path / "aside")
    else:
        with (folder / "1.bin").open("r+b") as file:
            file.write(b"\xff") if damage == "a byte" else file.truncate(MIB)
    second = on_fake_gpus(workers)
    answer = second.get()
    assert answer["secret"] == answer["birth"] != birth
    cause = "lacks its region" if damage == "missing" else "regions/1.bin"
    assert cause in second.worker()["last_recovery"]["skipped"]["snapshot"]
    assert once_saved(second)["id"] != snapshot["id"]
    second.close()
    assert on_fake_gpus(workers).get() == answer


def test_regions_that_a_crashed_process_filled_are_not_saved(on_fake_gpus, gpu_program, fake_host):
    crash_once = ["sh", "-c", '[ -e "$0" ] || ! touch "$0"', fake_host.faults / "crashed"]
    server = on_fake_gpus({"app": gpu_program(2, 20, before_snapshot=[{"command": crash_once}])})
    server.wait()
    assert "filled by an earlier process" in wait_for(lambda: server.events("regions_not_saved"), "why")[0]["message"]
    wait_for(lambda: server.worker()["snapshot"], "the snapshot")
    assert [each["region_bytes"] for each in server.snapshots()] == [0]
