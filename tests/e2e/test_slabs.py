"""The large GPU allocations of a program that knows nothing of Stoker outlive its processes."""

import os
import signal
import urllib.parse
from pathlib import Path

import psutil
import pytest
from support.faults import SABOTEUR
from support.server import wait_for, write_config
from support.slabs import slab_program

MIB = 1 << 20


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def on_a_gpu(request, on_fake_gpus, start, tmp_path):
    if request.param == "fake":
        return lambda keys: on_fake_gpus({"app": keys})
    return lambda keys: start("run", "-c", write_config(tmp_path / "stoker.toml", {"app": keys}))


def contents(server):
    answer = server.get()
    return answer["birth"], answer["weights"], answer["cache"]


def saved_snapshot(server):
    return wait_for(lambda: [each for each in server.snapshots() if each["region_bytes"]], "the baseline's file")[0]


@pytest.mark.parametrize("route", ["standby", "parked", "snapshot"])
def test_each_route_undoes_what_the_dead_instance_wrote(on_a_gpu, route):
    server = on_a_gpu(slab_program(recovery=list(dict.fromkeys([route, "snapshot"]))))
    birth = server.get()["birth"]
    for damaged, chunks in [(["cache"], 1), (["cache", "weights"], 2), ([], 0)]:
        server.wait(**({} if route == "snapshot" else {route: 1}))
        for name in damaged:
            assert server.get(f"/write/{name}/private")[name] == "private"
        recovery = server.kill_worker()
        assert (recovery["route"], recovery["repaired_bytes"]) == (route, chunks * 2 * MIB)
        assert contents(server) == (birth, birth, "")


def test_a_program_that_fills_its_card_has_a_standby_and_restarts_in_its_own_memory(on_fake_gpus, fake_host):
    server = on_fake_gpus({"app": slab_program(402, recovery=["standby", "snapshot"])})
    birth, pid = server.get()["birth"], server.wait(standby=1)
    assert fake_host.used_mib() == 402
    assert server.ask("restart", "app")["last_recovery"]["route"] == "standby"
    assert server.wait(standby=1) != pid and contents(server) == (birth, birth, "")
    assert saved_snapshot(server)["region_bytes"] < 3 * MIB  # zeros are not stored
    server.cli("stop", "app")
    wait_for(lambda: fake_host.used_mib() == 0, "the slabs to be freed")


def test_replicas_have_slabs_of_their_own(on_fake_gpus, fake_host):
    server = on_fake_gpus({"app": slab_program(replicas=2)})
    server.wait(active=2)
    wait_for(lambda: fake_host.used_mib() == 60, "two sets of slabs")
    server.cli("scale", "app", 1)
    wait_for(lambda: fake_host.used_mib() == 30, "one to be freed")


def test_memory_that_is_freed_goes_back_to_the_card(on_fake_gpus, fake_host):
    server = on_fake_gpus({"app": slab_program()})
    birth = server.get()["birth"]
    server.get("/free/cache")
    assert fake_host.used_mib() == 10
    server.get("/allocate/758")
    assert server.kill_worker()["route"] == "snapshot"
    assert (contents(server), fake_host.used_mib()) == ((birth, birth, ""), 30)


def test_large_virtual_memory_is_a_slab_and_its_handle_stays_valid(on_a_gpu):
    server = on_a_gpu(slab_program(96, "virtual", recovery=["standby", "snapshot"]))
    birth = server.get()["birth"]
    for request, repaired in [("/write/weights/wrong", 2 * MIB), ("/free/cache", 0), ("/write/cache/private", 2 * MIB)]:
        server.wait(standby=1)
        server.get(request)
        recovery = server.kill_worker()
        assert (recovery["route"], recovery["repaired_bytes"]) == ("standby", repaired)
        assert contents(server) == (birth, birth, "")


def test_virtual_memory_that_is_freed_or_exported_is_no_longer_the_supervisors(on_fake_gpus, fake_host):
    server = on_fake_gpus({"app": slab_program(96, "virtual", recovery=["cold"])})
    pid = server.wait()
    server.get("/export/weights")
    server.get("/free/weights")
    assert fake_host.used_mib() == 64
    server.get("/free/cache")
    assert fake_host.used_mib() == 0 and server.pids() == [pid]


def test_a_copy_that_exports_its_virtual_memory_goes_on_without_slabs(on_fake_gpus):
    server = on_fake_gpus({"app": slab_program(96, "virtual", retry_safe=True)})
    server.get("/export/weights")
    assert "cuMemExportToShareableHandle" in server.events("slabs_given_up")[0]["message"]


def test_a_park_keeps_what_the_program_has_written(on_a_gpu):
    server = on_a_gpu(slab_program())
    before = server.get("/write/cache/kept")
    server.cli("park", "app")
    assert server.get() == before
    server.kill_worker()
    assert server.get()["cache"] == ""


def test_a_parked_engine_drops_its_cache_and_all_its_memory(on_fake_gpus, fake_host):
    server = on_fake_gpus({"app": slab_program(preset="vllm")})
    birth = server.get("/write/cache/dropped")["birth"]
    server.cli("park", "app")
    wait_for(lambda: [each["state"] for each in server.worker()["instances"]] == ["parked"], "a copy for the wake")
    assert fake_host.used_mib() == 0
    assert contents(server) == (birth, birth, "") and server.worker()["last_recovery"]["route"] == "parked"


def test_a_migration_takes_the_slabs_along(on_fake_gpus, fake_host):
    server = on_fake_gpus({"app": slab_program()}, 2)
    before = server.get("/write/cache/kept")
    server.cli("migrate", "app", "--to", 1)
    assert server.get() == before
    wait_for(lambda: (fake_host.used_mib(0), fake_host.used_mib(1)) == (0, 30), "the source to be free")


def test_a_forced_migration_copies_the_slabs_and_the_routes_still_work(on_a_gpu):
    server = on_a_gpu(slab_program(recovery=["standby", "snapshot"]))
    birth = server.get()["birth"]
    before = server.get("/write/cache/kept")
    server.cli("migrate", "app", "--to", 0, "--force")
    assert server.get() == before
    server.wait(standby=1)
    assert server.kill_worker()["route"] == "standby"
    assert contents(server) == (birth, birth, "")


def test_an_exec_keeps_the_slabs_and_the_spares(on_a_gpu):
    server = on_a_gpu(slab_program(recovery=["standby", "parked", "snapshot"]))
    birth = server.get()["birth"]
    server.wait(standby=1, parked=1)
    server.cli("reload", "--exec")
    assert server.get("/write/weights/wrong")
    recovery = server.kill_worker()
    assert (recovery["route"], recovery["repaired_bytes"]) == ("standby", 2 * MIB)
    assert contents(server) == (birth, birth, "")


def test_a_new_supervisor_restores_from_an_import(on_a_gpu, tmp_path):
    first = on_a_gpu(slab_program())
    birth, snapshot = first.get()["birth"], saved_snapshot(first)
    assert first.ask("snapshot", "inspect", snapshot["id"])["format"] == 2
    first.close()
    first.cli("snapshot", "export", snapshot["id"], tmp_path / "export")
    first.cli("snapshot", "rm", snapshot["id"])
    first.cli("snapshot", "import", tmp_path / "export")
    second = on_a_gpu(slab_program())
    assert contents(second) == (birth, birth, "")
    assert second.kill_worker()["route"] == "snapshot"
    wait_for(lambda: second.worker()["baseline"]["in"] == "memory", "the baseline to be loaded")
    second.get("/write/weights/wrong")
    assert second.kill_worker()["repaired_bytes"] == 2 * MIB and contents(second) == (birth, birth, "")


@pytest.mark.parametrize(("before", "after"), [(0, 600), (600, 0)])
def test_what_other_programs_take_during_a_start_is_not_the_workers(on_fake_gpus, fake_host, tmp_path, before, after):
    fake_host.take(before)
    gate = tmp_path / "gate"
    os.mkfifo(gate)
    keys = slab_program()
    keys["command"] = ["sh", "-c", 'read -r _ <"$0"; exec "$@"', gate, *keys["command"]]
    server = on_fake_gpus({"app": keys | {"ignore_files": [gate]}})
    with gate.open("w"):
        fake_host.take(after)
    server.wait()
    assert server.ask("snapshot", "inspect", server.worker()["snapshot"])["gpu_bytes"] == 30 * MIB


@pytest.mark.parametrize("damage", ["a chunk", "the index", "missing"])
def test_a_damaged_baseline_is_never_served_from(on_fake_gpus, damage):
    first = on_fake_gpus({"app": slab_program()})
    birth, snapshot = first.get()["birth"], saved_snapshot(first)
    first.close()
    folder = Path(snapshot["path"]) / "regions"
    if damage == "missing":
        folder.rename(folder.parent.parent.parent / "aside")
    else:
        with (folder / "0.bin").open("r+b") as file:
            file.seek(*((MIB, os.SEEK_SET) if damage == "a chunk" else (-8, os.SEEK_END)))
            file.write(b"\xff")
        first.cli("snapshot", "verify", snapshot["id"], expect=1)
    second = on_fake_gpus({"app": slab_program()})
    answer = second.get()
    assert answer["weights"] == answer["birth"] != birth
    assert "baseline" in second.worker()["last_recovery"]["skipped"]["snapshot"]


def test_the_death_of_the_process_that_holds_the_gpu_is_the_instances(on_a_gpu):
    server = on_a_gpu(slab_program(30, "child"))
    birth, pid = server.get()["birth"], server.wait()
    (child,) = psutil.Process(pid).children()
    child.send_signal(signal.SIGKILL)
    assert server.recovery_from(pid)["repaired_bytes"] == 0 and contents(server) == (birth, birth, "")
    assert f"process {child.pid}, which held the GPU" in server.events("death")[0]["cause"]


def test_the_gpu_holder_of_a_program_that_was_started_cold_is_watched_too(on_fake_gpus):
    server = on_fake_gpus({"app": slab_program(30, "child", recovery=["cold"])})
    pid = server.wait()
    (child,) = psutil.Process(pid).children()
    wait_for(lambda: "stoker-lifeline" in Path(f"/proc/{child.pid}/maps").read_text(), "it to be watched")
    child.send_signal(signal.SIGKILL)
    assert server.recovery_from(pid)["route"] == "cold"


@pytest.mark.parametrize("thread", ["busy", "polling"])
def test_a_thread_that_uses_the_gpu_waits_while_the_slabs_are_away(on_a_gpu, thread):
    server = on_a_gpu(slab_program(30, thread, recovery=["standby", "snapshot"]))
    birth = server.get()["birth"]
    server.wait(standby=1)
    assert server.kill_worker()["route"] == "standby" and contents(server) == (birth, birth, "")


@pytest.mark.parametrize("how", ["politely", "abruptly"])
def test_a_server_may_replace_its_own_children(on_fake_gpus, fake_host, how):
    server = on_fake_gpus({"app": slab_program(30, "child", retry_safe=True)})
    pid, child = server.wait(), server.get(f"/exit/{how}")["pid"]
    assert server.get()["pid"] != child and server.pids() == [pid]
    wait_for(lambda: fake_host.used_mib() == 30, "the old child's slabs to be freed")


def test_a_users_own_library_is_kept(on_fake_gpus):
    server = on_fake_gpus({"app": slab_program(env={"LD_PRELOAD": SABOTEUR["LD_PRELOAD"]})})
    assert "saboteur.so" in Path(f"/proc/{server.wait()}/maps").read_text()
    assert server.kill_worker()["repaired_bytes"] == 0


def test_a_program_that_slabs_cannot_serve_goes_on_without_them_for_good(on_fake_gpus):
    first = on_fake_gpus({"app": slab_program(retry_safe=True)})
    pid = first.wait()
    first.get("/say/" + urllib.parse.quote("stoker: the program needs `slabs = false`, as it calls a client"))
    wait_for(lambda: "a client" in first.cli("logs", "app").stdout, "a client's text in its output")
    assert first.pids() == [pid]

    assert first.get("/share")["result"] == 0
    assert "cudaIpcGetMemHandle" in first.events("slabs_given_up")[0]["message"]
    first.close()
    second = on_fake_gpus({"app": slab_program()})
    pid = second.wait()
    assert second.get("/share")["result"] == 0 and second.pids() == [pid]
