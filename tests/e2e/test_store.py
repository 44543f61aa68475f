"""What a running supervisor keeps in its store, and what the commands say of it."""

import json
import os
from pathlib import Path

from support.paths import LIBEXEC
from support.server import stoker, wait_for, write_config


def ids(server):
    return [snapshot["id"] for snapshot in server.snapshots()]


def roll_out(server, tmp_path, keys, greeting):
    """Returns the snapshot of that version."""
    write_config(tmp_path / "stoker.toml", {"app": keys | {"env": {"GREETING": greeting}}})
    server.cli("reload")
    assert server.get()["greeting"] == greeting
    return wait_for(lambda: server.worker()["snapshot"], "a snapshot")


def test_only_superseded_snapshots_that_stoker_took_itself_go(program, little, tmp_path):
    server = program()
    server.wait()
    (imported,) = ids(server)
    server.cli("snapshot", "export", imported, tmp_path / "state/archive")
    server.cli("snapshot", "import", tmp_path / "state/archive")
    created = server.ask("snapshot", "create", "app")["id"]
    _, second, third = (roll_out(server, tmp_path, little, greeting) for greeting in "abc")
    wait_for(lambda: ids(server) == [third, second, created, imported], "the first version's snapshot to go")
    assert [each["automatic"] for each in server.snapshots()] == [True, True, False, False]


def test_after_a_rollback_the_older_snapshot_is_the_usable_one_and_survives_prune(program, little, tmp_path):
    server = program(env={"GREETING": "a"})
    server.wait()
    newer, older = (roll_out(server, tmp_path, little, greeting) for greeting in "ba")
    assert {each["id"]: each["usable"] for each in server.snapshots()} == {newer: False, older: True}

    def would_remove():
        return server.ask("snapshot", "prune", "--keep", 0, "--dry-run")["would_remove"]

    wait_for(lambda: would_remove() == [newer], "the other version to let go")
    assert server.ask("snapshot", "prune", "--keep", 0)["removed"] == [newer]
    assert server.kill_worker()["snapshot"] == older


def test_a_snapshot_that_one_host_sets_aside_is_used_by_another(program, tmp_path):
    first = program(recovery=["snapshot"])
    first.wait()
    (snapshot,) = first.snapshots()
    part = Path(snapshot["path"]) / "image/pstree.img"
    whole = part.read_bytes()
    part.write_bytes(whole[::-1])
    assert first.kill_worker()["route"] == "cold"
    part.write_bytes(whole)
    assert "set aside" in first.ask("snapshot", "inspect", snapshot["id"])["reason"]
    first.cli("snapshot", "export", snapshot["id"], tmp_path / "state/archive")
    first.close()

    other_host = ["unshare", "--uts", "sh", "-c", 'echo other >/proc/sys/kernel/hostname && exec "$@"', "sh"]
    second = program(recovery=["snapshot"], options={"wrapper": other_host})
    second.wait()
    assert second.ask("snapshot", "restore", snapshot["id"])["last_recovery"]["snapshot"] == snapshot["id"]


def test_a_criu_check_that_is_killed_is_tried_again(program, tmp_path):
    criu = tmp_path / "criu"
    criu.write_text(f'#!/bin/sh\nrm "$0.doomed" && kill -9 $$\nexec {LIBEXEC}/criu/criu "$@"\n')
    criu.chmod(0o755)
    doomed = tmp_path / "criu.doomed"
    doomed.touch()
    server = program(options={"env": {"STOKER_CRIU": str(criu)}})
    wait_for(lambda: server.worker()["snapshot"], "a snapshot")
    assert not doomed.exists()
    without_criu = server.cli("snapshot", "list", env=os.environ | {"STOKER_CRIU": "/nowhere"})
    assert "needs CRIU" in without_criu.stdout


def test_reports_take_a_workers_name(start, little, tmp_path):
    server = start("run", "-c", write_config(tmp_path / "stoker.toml", {"one": little, "two": little}))
    for name in ("one", "two"):
        server.wait(name=name)
    for name in ("one", "two"):
        assert [worker["name"] for worker in server.ask("status", name)["workers"]] == [name]
        assert [each["worker"] for each in server.ask("snapshot", "list", name)["snapshots"]] == [name]
        assert server.ask("events", name, "-n", 1)["worker"] == name
    assert 'did you mean "two"' in server.cli("status", "twoo", expect=2).stderr


def test_a_torn_event_costs_no_other(program, tmp_path):
    state = tmp_path / "state"
    state.mkdir(mode=0o700)
    for name in ("events.jsonl.1", "events.jsonl"):
        (state / name).write_text(json.dumps({"event": name}) + '\n{"time": "20')
    server = program(recovery=["cold"])
    server.wait()
    server.close()
    events = stoker("events", "--json", "--state-dir", state).stdout.splitlines()
    assert [json.loads(line)["event"] for line in events][:3] == ["events.jsonl.1", "events.jsonl", "ready"]
