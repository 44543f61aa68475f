"""A command of several ranks, which share GPU memory, has all that a command with one GPU has."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.driver import FakeHost
from support.ranks import RANK_MIB, expect_used, has_route, ranks_of, ranks_program, ring
from support.server import stoker, wait_for, write_config

MIB = 1 << 20
ON_ONE_GPU = {"gpus": 1, "env": {"NCCL_MULTI_RANK_GPU_ENABLE": "0"}}  # its kernels never wait for each other


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def two_ranks(request, on_fake_gpus, start, tmp_path):
    def two_ranks(**keys):
        if request.param == "fake":
            return on_fake_gpus({"app": ranks_program(**keys)}, 2)
        return start("run", "-c", write_config(tmp_path / "stoker.toml", {"app": ranks_program(**ON_ONE_GPU | keys)}))

    return two_ranks


@pytest.mark.parametrize("route", ["standby", "parked", "snapshot"])
def test_each_route_repairs_every_rank_and_joins_them_again(two_ranks, route):
    server = two_ranks(recovery=list(dict.fromkeys([route, "snapshot"])))
    birth = ring(server)["birth"]
    for rank, number in [(0, signal.SIGKILL), (1, signal.SIGTERM)]:
        pid = server.wait(**({} if route == "snapshot" else {route: 1}))
        ring(server, "private")
        server.get(f"/write/{rank}")
        ranks_of(pid)[rank].send_signal(number)
        recovery = server.recovery_from(pid)
        assert (recovery["route"], recovery["repaired_bytes"]) == (route, 5 * 2 * MIB)  # four mailboxes, and weights
        assert "private" not in str(server.get()["mail"])
        assert ring(server)["birth"] == birth


def test_a_park_an_exec_and_a_new_supervisor(two_ranks):
    first = two_ranks()
    before = ring(first, "kept")
    first.cli("park", "app")
    assert first.get() == before
    first.cli("reload", "--exec")
    first.cli("park", "app")
    first.cli("reload", "--exec")
    assert first.get() == before
    assert first.kill_worker()["route"] == "snapshot"
    wait_for(lambda: first.snapshots()[0]["region_bytes"], "the baseline's file")
    first.close()
    assert ring(two_ranks())["birth"] == before["birth"]


def test_ranks_of_a_second_copy_share_new_memory_with_each_other(two_ranks):
    server = two_ranks(recovery=["standby", "snapshot"])
    pid = server.wait(standby=1)
    server.kill_worker()  # the standby's sockets were given new names, and the next standby's get the old ones
    pid = server.wait(standby=1, without=[pid])
    for word in ("first", "second"):
        server.get("/reconnect")
        before = ring(server, word)
        server.cli("park", "app")
        assert server.get() == before and server.pids() == [pid]


def test_two_ranks_may_share_one_gpu(on_fake_gpus, fake_host):
    server = on_fake_gpus({"app": ranks_program(**ON_ONE_GPU)})
    assert server.kill_worker()["route"] == "snapshot" and ring(server)["gpus"] == [0, 0]
    expect_used(fake_host, [2 * RANK_MIB - 1])


@pytest.mark.parametrize("also", ["own-numbers", "peer"])
def test_ranks_may_number_the_gpus_themselves_or_reach_each_others(on_fake_gpus, fake_host, also):
    server = on_fake_gpus({"app": ranks_program(2, "--mib", "4,8", "--also", also, devices=[2, 0])}, 3)
    server.wait()
    server.cli("park", "app")
    expect_used(fake_host, [0, 0, 0])
    assert ring(server)["gpus"] == [2, 0] and server.worker()["last_recovery"]["route"] == "parked"
    assert server.kill_worker()["route"] == "snapshot" and ring(server)["gpus"] == [2, 0]
    expect_used(fake_host, [RANK_MIB + 4, 0, RANK_MIB])


@pytest.mark.parametrize("made_by", ["snapshot", "cold"])
def test_a_standby_that_loses_a_rank_is_replaced(on_fake_gpus, made_by):
    server = on_fake_gpus({"app": ranks_program(recovery=["standby", made_by])}, 2)
    server.wait(standby=1)
    (standby,) = server.pids("standby")
    ranks_of(standby)[1].kill()
    server.wait(standby=1, without=[standby])
    assert server.kill_worker()["route"] == "standby"


def test_the_ranks_are_checkpointed_and_restored_at_once(on_fake_gpus, fake_host):
    server = on_fake_gpus({"app": ranks_program()}, 2)
    first, second = ranks_of(server.wait())

    def is_checkpointed(rank):
        return fake_host.used_mib(rank) % 2 == 0  # the page outside the slabs has gone

    for call, command, done in [
        ("Checkpoint", "park", is_checkpointed),
        ("Restore", "wake", lambda r: not is_checkpointed(r)),
    ]:
        fault = fake_host.faults / f"cuCheckpointProcess{call}"
        fault.write_text(f"hang {first.pid}")
        with ThreadPoolExecutor() as pool:
            running = pool.submit(server.cli, command, "app")
            try:
                wait_for(lambda: done(1), f"the second rank's {call}")  # noqa: B023
                assert not done(0)
            finally:
                fault.unlink()
        running.result()
    assert ring(server) and second.is_running()


@pytest.mark.parametrize(
    ("arguments", "keys", "reason"),
    [
        (["--also", "multicast"], {}, "uses multicast memory"),
        (["--also", "small-ipc"], {}, "has opened a CUDA IPC handle"),
        (["--also", "kept-descriptor"], {}, "keeps a descriptor"),
        (["--also", "ownerless"], {}, "that none of them owns"),
        (["--also", "unseen-import"], {}, "twice failed after a restore"),
        (["--also", "no-library"], {}, "give up its slabs"),
        (["--also", "no-library"], {"slabs": False}, "only with `slabs`"),
        (["--also", "no-library"], {"canary": None}, "no `canary`"),
    ],
)
def test_ranks_that_could_not_be_restored_start_cold_and_say_why(on_fake_gpus, arguments, keys, reason):
    keys = {key: value for key, value in ranks_program(2, *arguments, **keys).items() if value is not None}
    if "no-library" in arguments and "canary" in keys:
        keys["canary"] = "/health"  # the fake driver's own IPC handles share no bytes
    server = on_fake_gpus({"app": keys}, 2)
    wait_for(lambda: reason in server.cli("status").stdout, "the reason")
    assert not has_route(server, "snapshot")
    birth = server.get()["birth"]
    assert server.kill_worker()["route"] == "cold" and server.get()["birth"] != birth


def test_what_a_checkpoint_cannot_hold_is_switched_off_unless_the_user_says(on_fake_gpus):
    server = on_fake_gpus({"app": ranks_program(env={"NCCL_RAS_ENABLE": "1"})}, 2)
    environment = Path(f"/proc/{ranks_of(server.wait())[0].pid}/environ").read_text().split("\0")
    assert {"NCCL_NVLS_ENABLE=0", "NCCL_RAS_ENABLE=1"} <= set(environment)
    status = server.cli("status").stdout
    assert "NCCL's multicast" in status and "RAS" not in status and "on cuda:0,cuda:1" in status


def test_a_migration_takes_every_rank_along_even_to_gpus_that_it_has(on_fake_gpus, fake_host):
    server = on_fake_gpus({"app": ranks_program()}, 4)
    before = ring(server, "kept")
    taken = [768 - RANK_MIB - 2] * 4  # no GPU has room for two ranks
    fake_host.take(*taken)
    for targets in ([2, 3], [3, 0], [0, 3]):
        server.cli("migrate", "app", "--to", ",".join(map(str, targets)))
        assert server.get() == before | {"gpus": targets}
        expect_used(fake_host, [mib + RANK_MIB * (gpu in targets) for gpu, mib in enumerate(taken)])
    assert server.kill_worker()["route"] == "snapshot" and ring(server)["gpus"] == [0, 3]


def test_a_move_needs_room_on_every_gpu_and_a_drain_replaces_one(on_fake_gpus, fake_host):
    server = on_fake_gpus({"app": ranks_program()}, 4)
    pid = server.wait()
    fake_host.take(0, 0, 764, 0)
    assert "is free on cuda:2" in server.cli("migrate", "app", "--to", "3,2", expect=1).stderr
    for targets, objection in [
        ("3", "name as many"),
        ("3,3", "named twice"),
        ("0,1", "already"),
        ("3,cpu", "one type"),
    ]:
        assert objection in server.cli("migrate", "app", "--to", targets, expect=2).stderr
    assert "app is on cuda:3,cuda:1 now" in server.cli("drain", 0).stdout
    assert ring(server)["gpus"] == [3, 1] and server.pids() == [pid]


def test_a_program_that_sees_only_its_devices_is_started_anew_on_others(on_fake_gpus, fake_host):
    server = on_fake_gpus({"app": ranks_program(devices=[0, 1])}, 3)
    before = ring(server)
    assert before["seen"] == [2, 2]
    server.cli("migrate", "app", "--to", "1,0")
    assert server.get() == before | {"gpus": [1, 0]}
    server.cli("drain", 1)
    after = ring(server)
    assert (after["gpus"], after["seen"]) == ([2, 0], [2, 2]) and server.worker()["migrations"] == 2
    assert server.kill_worker()["route"] == "snapshot" and ring(server) == after
    expect_used(fake_host, [RANK_MIB, 0, RANK_MIB])


def test_auto_takes_the_emptiest_gpus_and_as_many_as_the_engines_flag_says(on_fake_gpus, fake_host, tmp_path):
    fake_host.take(300, 0, 0, 200, 0, 0)
    workers = {name: ranks_program(preset="vllm", path_prefix=f"/{name}") for name in ("a", "b")}
    server = on_fake_gpus(workers, 6)
    placed = {name: ring(server, prefix=f"/{name}")["gpus"] for name in workers}
    assert sorted(placed["a"] + placed["b"]) == [1, 2, 4, 5]
    fake_host.take(0, 100, 100, 0, 100, 100)
    server.cli("restart", "a", "--cold")
    assert ring(server, prefix="/a")["gpus"] == placed["a"]

    config = write_config(tmp_path / "large.toml", {"a": ranks_program(8, preset="vllm")})
    assert "needs 8 GPUs" in stoker("check", "-c", config, env=os.environ | fake_host.env, expect=2).stderr


def test_a_gpu_that_disappears_is_replaced(on_fake_gpus, fake_host):
    server = on_fake_gpus({"app": ranks_program()}, 3)
    pid = server.wait()
    (fake_host.faults / "lost").write_text("1")
    os.kill(pid, signal.SIGKILL)
    server.recovery_from(pid)
    assert ring(server)["gpus"] == [0, 2]


def test_an_export_runs_on_other_gpus_of_another_host(on_fake_gpus, start, tmp_path):
    keys = {"ignore_env": ["FAKE_CUDA_*"]}
    first = on_fake_gpus({"app": ranks_program(devices=[0, 1], **keys)}, 3)
    birth = ring(first)["birth"]
    snapshot = wait_for(lambda: [each for each in first.snapshots() if each["region_bytes"]], "the baseline")[0]
    first.cli("snapshot", "export", snapshot["id"], tmp_path / "export")
    first.close()

    host = FakeHost(tmp_path / "other-faults")
    host.env |= {"FAKE_CUDA_HOST": "1", "FAKE_CUDA_GPUS": "3"}
    stoker("snapshot", "import", tmp_path / "export", "--state-dir", tmp_path / "other", env=os.environ | host.env)
    config = write_config(tmp_path / "other.toml", {"app": ranks_program(devices=[2, 1], **keys)})
    answer = ring(start("run", "-c", config, state=tmp_path / "other", env=host.env))
    assert (answer["birth"], answer["gpus"]) == (birth, [2, 1])
