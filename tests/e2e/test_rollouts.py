"""`restart`, `reload` and `snapshot restore` prove a new version before they end the old one."""

import contextlib
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.models import seeded_model
from support.server import is_running, wait_for, write_config
from support.streams import Stream, frozen_stream

BROKEN = "syntax error(\n"
# The program starts once the test has made the file `go`.
WAITING = "import os, time\nopen('waiting', 'w')\nwhile not os.path.exists('go'): time.sleep(0.005)\n"
LONG = {"prompt": "A", "max_tokens": 2000, "ignore_eos": True, "temperature": 0}


@pytest.fixture
def edit(little):
    """Puts text in front of the program that `program` runs."""
    script = Path(little["command"][2])
    original = script.read_text()
    return lambda text: script.write_text(text + original)


def greeting(text):
    return f"import os; os.environ['GREETING'] = {text!r}\n"


@contextlib.contextmanager
def answers_meanwhile(ask):
    """A client asks again and again. Gives the set of its answers."""
    answers, done = set(), threading.Event()

    def keep_asking():
        while not done.is_set() or not answers:
            answers.add(ask())

    with ThreadPoolExecutor() as pool:
        client = pool.submit(keep_asking)
        try:
            yield answers
        finally:
            done.set()
        client.result()


@pytest.mark.parametrize("command", [["restart", "app"], ["reload"]])
def test_broken_code_fails_the_command_and_clients_notice_nothing(program, edit, command):
    server = program(replicas=2, standby=1)
    server.wait(active=2, standby=1)
    pids, birth = server.pids(), server.get()["birth"]
    edit(BROKEN)
    with answers_meanwhile(lambda: server.get()["birth"]) as births:
        assert "SyntaxError" in server.cli(*command, expect=1).stderr
    assert (births, server.pids(), len(server.events("rollout_failed"))) == ({birth}, pids, 1)
    assert server.kill_worker()["route"] == "standby" and server.get()["birth"] == birth


def test_broken_weights_fail_a_restart_and_leave_the_model_serving(engine, model_copy):
    server = engine(model=model_copy, recovery=["cold"])
    pid, answer = server.wait(), server.text()
    os.truncate(next(model_copy.glob("*.safetensors")), 1000)
    assert ".safetensors" in server.cli("restart", "chat", expect=1).stderr
    assert (server.wait(), server.text()) == (pid, answer)


@pytest.mark.parametrize("command", [["restart", "app"], ["reload"]])
def test_the_old_version_serves_until_the_new_one_does_and_takes_its_spares_along(program, edit, tmp_path, command):
    server = program(replicas=2, standby=1, parked=1)
    server.wait(active=2, standby=1, parked=1)
    old = [each["pid"] for each in server.worker()["instances"]]
    edit(greeting("new") + WAITING)
    with ThreadPoolExecutor() as pool:
        rolling = pool.submit(server.cli, *command)
        wait_for((tmp_path / "waiting").exists, "the new version to start")
        assert server.get()["greeting"] is None
        assert (server.worker()["state"], server.worker()["activity"]) == ("ready", "rolling_out")
        (tmp_path / "go").touch()
        rolling.result()
    assert len(server.pids()) == 2 and not any(map(is_running, old))
    for _ in range(3):
        server.kill_worker()
        assert server.get()["greeting"] == "new"


def test_after_snapshot_restore_no_spare_of_another_snapshot_is_left(program):
    server = program(recovery=["standby", "parked", "snapshot"])
    server.wait(standby=1, parked=1)
    first = server.get()["birth"]
    server.cli("snapshot", "restore", server.ask("snapshot", "create", "app")["id"])
    second = server.get()["birth"]
    assert second != first
    for _ in range(2):
        server.kill_worker()
        assert server.get()["birth"] == second


def test_restart_cold_uses_no_older_snapshot_then_or_later(program):
    server = program(recovery=["snapshot"])
    first = server.get()["birth"]
    server.cli("restart", "app")
    assert server.get()["birth"] == first
    assert server.ask("restart", "app", "--cold")["last_recovery"]["route"] == "cold"
    second = server.get()["birth"]
    assert second != first
    assert server.kill_worker()["route"] == "snapshot" and server.get()["birth"] == second
    server.cli("snapshot", "rm", server.worker()["snapshot"])
    server.kill_worker()
    assert server.get()["birth"] not in (first, second)


def test_a_restart_whose_canary_differs_ends_no_replica(program, tmp_path):
    server = program(canary={"path": "/canary", "pointer": "/mood"}, recovery=["snapshot"])
    pid = server.wait()
    (tmp_path / "mood").write_text("changed")
    assert "--cold" in server.cli("restart", "app", expect=1).stderr
    wait_for(lambda: "cannot make a snapshot" in server.log(), "a new snapshot to fail its canary too")
    assert server.pids() == [pid]
    server.cli("restart", "app", "--cold")


def test_reload_retries_a_failed_worker(program, edit):
    edit(BROKEN)
    server = program(recovery=["cold"], restart_limit=0)
    wait_for(lambda: server.states() == {"app": "failed"}, "the failure")
    assert "SyntaxError" in server.cli("reload", expect=1).stderr
    edit("")
    assert server.ask("reload")["changed"] == ["app"] and server.get()


@pytest.mark.parametrize("disturbance", ["touched", "missing for a moment"])
def test_files_that_stay_the_same_cost_no_stream_and_no_replica(engine, model_copy, tmp_path, disturbance):
    server = engine(model=model_copy, replicas=2, recovery=["snapshot"])
    server.wait(active=2)
    dying, healthy = server.pids()
    expected = Stream(server, **LONG).finish().token_ids
    stream = Stream(server, **LONG)
    stream.wait_for_tokens(1)
    shutil.copytree(model_copy, tmp_path / "copy", copy_function=shutil.copy)  # the same bytes, with new times
    shutil.rmtree(model_copy)
    if disturbance == "touched":
        (tmp_path / "copy").rename(model_copy)
    os.kill(dying, signal.SIGKILL)
    if disturbance == "missing for a moment":
        wait_for(lambda: dying not in server.pids(), "the death")
        (tmp_path / "copy").rename(model_copy)
    assert stream.finish().token_ids == expected
    assert server.recovery_from(dying)["route"] == "snapshot" and server.pids()[0] == healthy
    assert server.ask("reload")["unchanged"] == ["chat"]


def test_a_crash_after_an_edit_mixes_no_versions_and_ends_no_healthy_replica(program, edit):
    server = program(replicas=2, recovery=["cold"])
    server.wait(active=2)
    dying, healthy = server.pids()
    edit(greeting("new"))
    os.kill(dying, signal.SIGKILL)
    failure = wait_for(lambda: server.worker()["failure"], "the worker to say why it lacks a replica")
    assert "little_server.py has changed" in failure and "stoker restart app" in failure
    assert (server.pids(), server.get()["greeting"]) == ([healthy], None)
    server.cli("restart", "app")
    assert server.wait(active=2) and server.get()["greeting"] == "new"


@pytest.mark.parametrize("correction", ["the config", "the files", "stop"])
def test_a_newer_command_does_not_wait_for_a_rollout_that_hangs(program, little, edit, tmp_path, correction):
    server = program(recovery=["cold"])
    pid = server.wait()
    hanging = little | {"recovery": ["cold"], "command": [little["command"][0], "-c", WAITING]}
    if correction == "the files":
        edit(WAITING)
    else:
        write_config(tmp_path / "stoker.toml", {"app": hanging})
    with ThreadPoolExecutor() as pool:
        first = pool.submit(server.cli, "reload", expect=None)
        wait_for((tmp_path / "waiting").exists, "the new version to hang")
        edit(greeting("mended") if correction == "the files" else "")
        write_config(tmp_path / "stoker.toml", {"app": little | {"recovery": ["cold"]}})
        server.cli(*(["stop", "app"] if correction == "stop" else ["reload"]))
    if correction == "stop":
        server.cli("reload")
        assert "stopped meanwhile" in first.result().stderr
        assert (server.worker()["state"], server.worker()["instances"]) == ("stopped", [])
    elif correction == "the config":
        assert "a newer command" in first.result().stderr and server.wait() == pid
    else:
        assert first.result().returncode == 0 and server.get()["greeting"] == "mended"


@pytest.mark.parametrize("region_mib", [None, 400])
def test_where_both_do_not_fit_a_failed_rollout_wakes_the_very_same_process(
    on_fake_gpus, fake_host, gpu_program, tmp_path, region_mib
):
    keys = gpu_program(500 - (region_mib or 0), region_mib, recovery=["cold"])
    server = on_fake_gpus({"app": keys})
    pid, birth = server.wait(), server.get()["birth"]
    write_config(tmp_path / "stoker.toml", {"app": keys | {"command": ["false"]}})
    with answers_meanwhile(lambda: server.get()["birth"]) as births:
        assert "keeps its old settings" in server.cli("reload", expect=1).stderr
    assert (births, server.wait(), server.worker()["last_recovery"]["route"]) == ({birth}, pid, "parked")
    assert fake_host.used_mib() < 520


def test_a_failure_during_the_rollback_still_ends_with_the_old_version(on_fake_gpus, fake_host, gpu_program, tmp_path):
    keys = gpu_program(100, 400, recovery=["cold"])
    server = on_fake_gpus({"app": keys})
    pid, secret = server.wait(), server.get()["secret"]
    (fake_host.faults / "cuCheckpointProcessRestore").write_text("fail 999")
    write_config(tmp_path / "stoker.toml", {"app": keys | {"command": ["false"]}})
    server.cli("reload", expect=1)
    assert server.get()["secret"] == secret and server.wait() != pid
    assert fake_host.used_mib() < 520


def test_a_stop_in_the_middle_of_a_move_leaves_the_program_where_it_was(on_fake_gpus, fake_host, gpu_program):
    server = on_fake_gpus({"app": gpu_program(50, 20, recovery=["cold"])}, 2)
    server.wait()
    fault = fake_host.faults / "cuCheckpointProcessRestore"
    fault.write_text("hang")
    with ThreadPoolExecutor() as pool:
        moving = pool.submit(server.cli, "migrate", "app", "--to", 1, expect=1)
        wait_for(fault.with_suffix(".reached").exists, "the restore on the target")
        assert server.ask("stop", "app")["device"] == "cuda:0"
        assert "stopped meanwhile" in moving.result().stderr
    fault.unlink()
    wait_for(lambda: fake_host.used_mib(0) == fake_host.used_mib(1) == 0, "the GPUs' memory")
    server.cli("start", "app")
    assert server.get()["gpu"] == fake_host.uuid(0)


@pytest.mark.parametrize("room_for_both", [True, False])
@pytest.mark.parametrize("change", [{"max_sequences": 7}, {"model": "tiny-qwen2"}, {"quantize_kv": "fp8"}])
def test_a_stream_that_outlasts_the_drain_goes_on_if_the_model_is_the_same(engine, tmp_path, change, room_for_both):
    keys = {"model": seeded_model(), "device": "cpu:0", "threads": 1, "kv_cache": "8MiB", "recovery": ["cold"]}
    settings = {"cpu_devices": "30MiB" if room_for_both else "15MiB", "drain_timeout": "100ms"}
    server = engine(settings=settings, **keys)
    expected = Stream(server, **LONG).finish()
    pid = server.wait()
    stream = frozen_stream(server, pid, cache_salt="apart", **LONG)
    change = {"model": seeded_model(change["model"])} if "model" in change else change
    write_config(tmp_path / "stoker.toml", {"chat": keys | change}, **settings)
    with ThreadPoolExecutor() as pool:
        reloading = pool.submit(server.cli, "reload")
        if not room_for_both:
            wait_for(lambda: server.states() == {"chat": "parking"}, "the drain to be over")
            os.kill(pid, signal.SIGCONT)
        reloading.result()
    if "max_sequences" not in change:
        assert "model was changed" in server.cause_of(stream.join().error["message"])
        assert stream.token_ids == expected.token_ids[: len(stream.token_ids)]
    else:
        assert stream.finish().choices() == expected.choices()
        assert len({chunk["id"] for chunk in stream.chunks}) == 1
