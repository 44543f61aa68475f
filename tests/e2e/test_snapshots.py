"""A supervisor and its snapshots: reuse, damage, staleness, and hosts that lack the route."""

import contextlib
import json
import os
import shutil
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import xxhash
from support.models import make_model
from support.scarcity import NO_PRIVILEGES, small_disk
from support.server import is_running, wait_for

SNAPSHOT = {"recovery": ["snapshot"]}


def largest_part(snapshot):
    return max((path for path in Path(snapshot["path"]).rglob("*") if path.is_file()), key=lambda p: p.stat().st_size)


def flip_a_byte(snapshot):
    with largest_part(snapshot).open("r+b") as part:
        part.seek(part.seek(0, os.SEEK_END) // 2)
        byte = part.read(1)[0]
        part.seek(-1, os.SEEK_CUR)
        part.write(bytes([byte ^ 1]))


def cut_short(snapshot):
    os.truncate(largest_part(snapshot), 4096)


def lose_the_manifest(snapshot):
    (Path(snapshot["path"]) / "manifest.json").unlink()


def record_another_canary(snapshot):
    path = Path(snapshot["path"]) / "manifest.json"
    manifest = json.loads(path.read_text()) | {"canary": "another answer"}
    del manifest["checksum"]
    text = json.dumps(manifest, separators=(",", ":"), ensure_ascii=False)
    path.write_text(json.dumps(manifest | {"checksum": xxhash.xxh3_128_hexdigest(text.encode())}))


def test_a_new_supervisor_starts_from_the_snapshot_of_one_that_was_killed(engine, device):
    first = engine(device, standby=1)
    answer = first.text()
    first.wait(standby=1)
    (snapshot,) = first.snapshots()
    assert stat.S_IMODE(Path(snapshot["path"]).parent.stat().st_mode) == 0o700
    processes = first.descendants()
    first.kill()
    wait_for(lambda: not any(is_running(process.pid) for process in processes), "the orphans to end")

    second = engine(device)
    assert second.text() == answer
    assert second.worker()["last_recovery"]["snapshot"] == snapshot["id"]
    assert second.worker()["last_recovery"]["route"] == "snapshot"
    assert len(second.snapshots()) == 1


@pytest.mark.parametrize("damage", [flip_a_byte, cut_short, lose_the_manifest])
def test_a_damaged_snapshot_is_never_run_and_is_replaced(engine, damage):
    server = engine(**SNAPSHOT)
    answer = server.text()
    (snapshot,) = server.snapshots()
    server.cli("snapshot", "verify", snapshot["id"])
    damage(snapshot)
    server.cli("snapshot", "verify", snapshot["id"], expect=1)

    recovery = server.kill_worker()
    assert recovery["route"] == "cold" and snapshot["id"] in recovery["skipped"]["snapshot"]
    assert snapshot["id"] in server.log()
    assert server.text() == answer

    wait_for(lambda: server.worker()["snapshot"] not in (None, snapshot["id"]), "a new snapshot")
    assert server.kill_worker()["route"] == "snapshot"


def test_other_settings_make_a_snapshot_stale(engine):
    first = engine(**SNAPSHOT)
    first.wait()
    first.close()
    second = engine(max_context=512, **SNAPSHOT)
    second.wait()
    start = second.worker()["last_recovery"]
    assert start["route"] == "cold" and "max_context" in start["skipped"]["snapshot"]


def test_changed_weights_never_come_back_stale(engine, model_copy, tmp_path):
    server = engine(model=model_copy, **SNAPSHOT)
    old_answer = server.text()
    for seed, change in [("7", server.kill_worker), ("8", lambda: server.cli("restart", "chat"))]:
        other = make_model("tiny-llama", tmp_path / seed, "--seed", seed)
        for weights in other.glob("*.safetensors"):
            shutil.copy(weights, model_copy)
        change()
        assert server.worker()["last_recovery"]["route"] == "cold"
        assert server.text() != old_answer
        old_answer = server.text()


def test_a_snapshot_that_fails_the_canary_is_set_aside(engine):
    server = engine(**SNAPSHOT)
    answer = server.text()
    (snapshot,) = server.snapshots()
    record_another_canary(snapshot)

    recovery = server.kill_worker()
    assert recovery["route"] == "cold" and "canary" in recovery["skipped"]["snapshot"]
    assert [event["snapshot"] for event in server.events("set_aside")] == [snapshot["id"]]
    assert server.events("kv_distrusted")
    assert server.text() == answer
    assert "canary" in server.cli("snapshot", "inspect", snapshot["id"]).stdout


def test_create_restore_and_remove(engine):
    server = engine(**SNAPSHOT)
    answer = server.text()
    pid = server.wait()
    (first,) = server.snapshots()
    second = server.ask("snapshot", "create", "chat")
    assert server.wait() == pid
    assert {each["id"] for each in server.snapshots()} == {first["id"], second["id"]}

    restored = server.ask("snapshot", "restore", first["id"][:8])
    assert restored["last_recovery"]["snapshot"] == first["id"]
    assert server.wait() != pid and server.text() == answer

    server.cli("stop", "chat")
    assert server.ask("snapshot", "restore", second["id"])["last_recovery"]["snapshot"] == second["id"]
    server.cli("snapshot", "restore", first["id"])

    server.cli("snapshot", "rm", first["id"])
    assert server.kill_worker()["snapshot"] == second["id"]
    assert first["id"] in server.cli("snapshot", "restore", first["id"], expect=None).stderr


def test_without_criu_the_service_runs_and_says_so_once(engine):
    server = engine(options={"env": {"STOKER_CRIU": "/nonexistent/criu"}})
    answer = server.text()
    for _ in range(2):
        recovery = server.kill_worker()
        assert recovery["route"] == "cold" and "CRIU" in recovery["skipped"]["snapshot"]
    assert server.text() == answer
    assert server.log().count("without the snapshot route") == 1


def test_without_privileges_the_other_routes_work(engine):
    server = engine(standby=1, parked=1, options={"wrapper": NO_PRIVILEGES})
    answer = server.text()
    server.wait(standby=1, parked=1)
    assert server.log().count("without the snapshot route") == 1
    assert server.kill_worker()["route"] == "standby"
    assert server.text() == answer

    server.wait(standby=1, parked=1)
    processes = server.descendants()
    server.kill()
    wait_for(lambda: not any(is_running(process.pid) for process in processes), "the orphans to end")


def test_a_full_disk_costs_the_route_and_not_the_service(engine, tmp_path):
    server = engine(options={"wrapper": small_disk(tmp_path / "state/snapshots")}, **SNAPSHOT)
    answer = server.text()
    assert "free" in server.events("snapshot_failed")[0]["message"]
    assert server.kill_worker()["route"] == "cold"
    assert server.text() == answer


def kill_criu_and_worker(server, tool_argument):
    """Kills CRIU and the process that it is dumping or restoring. False if CRIU was not caught at it."""
    for process in server.descendants():
        with contextlib.suppress(psutil.Error):
            if tool_argument in process.cmdline() and process.name() != "stoker-init":
                init = next(parent for parent in process.parents() if parent.name() == "stoker-init")
                for member in [process, *init.children(recursive=True)]:
                    with contextlib.suppress(psutil.Error):
                        member.kill()
                return True
    return False


def test_a_death_during_a_dump_leaves_no_snapshot_and_the_next_works(engine):
    server = engine(**SNAPSHOT)
    answer = server.text()
    with ThreadPoolExecutor() as pool:

        def interrupted():
            before = server.snapshots()
            creating = pool.submit(server.cli, "snapshot", "create", "chat", expect=None)
            while not creating.done() and not kill_criu_and_worker(server, "dump"):
                pass
            return creating.result().returncode == 1 and server.snapshots() == before

        wait_for(interrupted, "a dump to be interrupted")
    assert server.text() == answer
    made = server.ask("snapshot", "create", "chat")
    assert server.kill_worker()["snapshot"] == made["id"]


def test_a_death_during_a_restore_falls_to_the_next_route(engine):
    server = engine(restart_limit=1000, restart_backoff="1ms", **SNAPSHOT)
    answer = server.text()

    def interrupted():
        pid = server.wait()
        os.kill(pid, signal.SIGKILL)
        with ThreadPoolExecutor() as pool:
            recovering = pool.submit(server.recovery_from, pid)
            while not recovering.done() and not kill_criu_and_worker(server, "restore"):
                pass
        return recovering.result()["route"] == "cold"

    wait_for(interrupted, "a restore to be interrupted")
    assert server.text() == answer
    assert server.kill_worker()["route"] == "snapshot"
