"""`stoker reload --exec` moves to another binary, and keeps everything."""

import contextlib
import http.client
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from support.models import seeded_model
from support.paths import BUILD
from support.server import PATIENCE_S, is_running, stoker, wait_for, write_config
from support.streams import Stream, frozen_stream

PAGE = 64
PROMPT = random.Random(0).choices(range(10, 1000), k=5 * PAGE + 7)


@pytest.fixture
def upgrade(tmp_path):
    """Another installed tree."""
    for folder in ("bin", "libexec"):
        shutil.copytree(BUILD / folder, tmp_path / "new" / folder)
    return tmp_path / "new/bin/stoker"


def move_to(program, server):
    command = [program, "reload", "--exec", "--json", "--state-dir", server.state]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, check=False)


def begin_exec(server, pool, **options):
    moving = pool.submit(server.cli, "reload", "--exec", **options)
    wait_for(lambda: "reloaded" in server.log(), "the exec to begin")
    return moving


def hang_a_request(server, pool):
    hanging = pool.submit(server.http.get, "/hang")
    wait_for(lambda: "hanging" in server.cli("logs", "app").stdout, "the request")
    return hanging


def all_pids(server):
    return [each["pid"] for worker in server.ask("status")["workers"] for each in worker["instances"]]


def test_it_keeps_the_listener_regions_and_workers_and_rebuilds_the_snapshot(engine, device, upgrade):
    server = engine(device, standby=1, parked=1)
    answer = server.text(PROMPT), server.text(PROMPT)
    server.wait(standby=1, parked=1)
    pids, old = all_pids(server), server.worker()["snapshot"]
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.connect()
    connection.auto_open = False

    assert json.loads(move_to(upgrade, server).stdout)["program"] == str(upgrade)
    assert psutil.Process(server.pid).exe() == str(upgrade)
    assert all_pids(server)[:3] == pids
    connection.request("GET", "/health")
    assert connection.getresponse().status == 200
    assert server.cached_tokens(PROMPT) == 5 * PAGE
    assert wait_for(lambda: server.worker()["snapshot"], "a snapshot of the new engine") != old
    wait_for(lambda: all(each.status() != psutil.STATUS_ZOMBIE for each in server.descendants()), "the reaping")
    for _ in range(2):  # by the old standby, then by one of the new program's
        assert server.kill_worker()["route"] == "standby"
        assert server.text(PROMPT) == answer[1]
        server.wait(standby=1, parked=1)
    assert psutil.Process(server.pids()[0]).exe().startswith(str(upgrade.parents[1]))


def test_streams_and_waiting_requests_go_on_across_it(engine):
    server = engine(recovery=["cold"], max_sequences=3)
    request = {"max_tokens": 700, "ignore_eos": True, "temperature": 1.0, "seed": 3, "logprobs": 1}
    expected = Stream(server, prompt="A", **request).finish().choices()
    whole = server.complete("B", n=2, **request)["choices"]
    carried = 0
    with ThreadPoolExecutor() as pool:
        while carried < 2:
            streams = [Stream(server, prompt="A", cache_salt=str(i), **request) for i in range(4)]
            unstreamed = pool.submit(server.complete, "B", n=2, **request)
            wait_for(lambda running=streams: any(stream.token_ids for stream in running), "a token")
            server.cli("reload", "--exec")
            assert [stream.finish().choices() for stream in streams] == [expected] * 4
            assert unstreamed.result()["choices"] == whole
            carried += server.worker()["tokens"]["generated"] > 0  # counted since the exec
    wait_for(lambda: server.worker()["kv"]["in_use"] == 0, "the pages")


def test_no_request_is_dropped_and_no_descriptor_leaks(start, little, tmp_path):
    chat = {"model": seeded_model(), "device": "cpu", "threads": 1, "recovery": ["cold"]}
    workers = {"chat": chat, "app": little | {"path_prefix": "/app", "recovery": ["cold"]}}
    server = start("run", "-c", write_config(tmp_path / "stoker.toml", workers))
    asks = [lambda: server.text(model="chat"), lambda: server.get("/app")["birth"]]
    answers = [ask() for ask in asks]
    done = threading.Event()

    def keep_asking(index):
        while not done.is_set():
            assert asks[index]() == answers[index]

    before = server.descriptors()
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_asking, index) for index in (0, 1, 0, 1)]
        try:
            for _ in range(10):
                server.cli("reload", "--exec")
        finally:
            done.set()
        for client in clients:
            client.result()
    server.http.close()
    wait_for(lambda: server.descriptors() <= before, "the descriptors")


def test_parked_stopped_and_failed_workers_stay_so(on_fake_gpus, fake_host, gpu_program):
    workers = {name: gpu_program(8, 20, path_prefix=f"/{name}", recovery=["cold"]) for name in ("parked", "stopped")}
    server = on_fake_gpus(workers | {"failed": {"command": ["./missing"], "device": "cpu"}}, 2)
    before = server.get("/parked")
    server.cli("migrate", "parked", "--to", 1)
    server.cli("park", "parked")
    server.cli("stop", "stopped")
    server.cli("reload", "--exec")
    wait_for(lambda: server.states() == {name: name for name in ("parked", "stopped", "failed")}, "the states")
    assert "missing" in server.worker("failed")["failure"]
    assert server.get("/parked") == before | {"calls": 2, "count": 2, "gpu": fake_host.uuid(1)}
    assert server.kill_worker(name="parked")["route"] == "cold"
    assert server.get("/parked")["secret"] == before["secret"]


def test_it_works_without_a_config_file_and_still_ends_with_its_workers(start):
    server = start("serve", seeded_model(), "--port", 0, "--device", "cpu", "--recovery", "cold", "--name", "chat")
    server.ask("scale", "chat", 2)
    pids = all_pids(server)
    server.cli("reload", "--exec")
    assert all_pids(server) == pids and server.text()
    family = server.descendants()
    server.kill()
    wait_for(lambda: not any(is_running(each.pid) for each in family), "the workers to end")


def test_it_keeps_what_scale_has_set_until_the_file_changes_the_number(program, little, tmp_path):
    server = program(recovery=["cold"])
    server.cli("scale", "app", 3)
    pids = all_pids(server)
    assert server.ask("reload", "--exec")["unchanged"] == ["app"]
    assert (server.worker()["replicas"], all_pids(server)) == (3, pids)
    write_config(tmp_path / "stoker.toml", {"app": little | {"recovery": ["cold"], "replicas": 2}})
    server.cli("reload")
    assert server.wait(active=2) == pids[0]


def test_the_question_of_release_0_1_0_is_answered_with_a_refusal(little, tmp_path):
    config = write_config(tmp_path / "stoker.toml", {"app": little})
    asked = os.environ | {"STOKER_CAN_INHERIT": "1"}
    result = stoker("run", "-c", config, "--state-dir", tmp_path / "state", env=asked, expect=1)
    assert result.stdout == "" and "shut the supervisor down" in result.stderr


def test_what_would_go_wrong_is_refused_and_changes_nothing(program, upgrade, tmp_path):
    server = program(settings={"drain_timeout": 0}, recovery=["cold"])
    pid = server.wait()
    with ThreadPoolExecutor() as pool:
        hanging = hang_a_request(server, pool)
        assert "1 requests have not ended" in move_to(upgrade, server).stderr
        assert server.get()
        os.kill(pid, signal.SIGKILL)
        hanging.result()
    pid = server.wait(without=[pid])

    shutil.rmtree(upgrade.parents[1] / "libexec")
    assert "cannot find the folder libexec" in move_to(upgrade, server).stderr
    (tmp_path / "stoker.toml").write_text("listen = ")
    assert "stoker.toml:1" in server.cli("reload", "--exec", expect=1).stderr
    assert server.wait() == pid and psutil.Process(server.pid).exe() != str(upgrade)


def test_a_restart_then_takes_no_spare_of_the_old_engine(engine, upgrade):
    server = engine(recovery=["standby"])
    server.wait(standby=1)
    assert move_to(upgrade, server).returncode == 0
    server.cli("restart", "chat")
    assert psutil.Process(server.pids()[0]).exe().startswith(str(upgrade.parents[1]))


def test_health_is_answered_while_a_programs_request_runs_out(program):
    server = program(settings={"drain_timeout": "1h"}, recovery=["cold"])
    pid = server.wait()
    with ThreadPoolExecutor() as pool:
        hang_a_request(server, pool)
        moving = pool.submit(server.cli, "reload", "--exec")

        def held():
            with contextlib.suppress(httpx.ReadTimeout):
                return not server.http.get("/", timeout=0.5)
            return True

        wait_for(held, "new requests to be held")
        assert server.http.get("/health/live").status_code == 200
        os.kill(pid, signal.SIGKILL)
        moving.result()


def test_a_client_that_stalls_in_mid_request_holds_up_no_other(engine):
    server = engine(settings={"drain_timeout": "1h"}, recovery=["cold"])
    answer = server.text()
    with socket.create_connection(server.url.removeprefix("http://").split(":")) as slow, ThreadPoolExecutor() as pool:
        slow.sendall(b"POST /v1/compl")
        moving = begin_exec(server, pool)
        assert [server.text() for _ in range(3)] == [answer] * 3
        slow.close()
        moving.result()


def test_a_command_that_waits_for_the_paused_streams_lets_them_go_on(engine):
    server = engine(settings={"drain_timeout": "20s"}, recovery=["cold"])
    pid = server.wait()
    # The exec waits for the engine to let go of this stream.
    stream = frozen_stream(server, pid, prompt="A", max_tokens=700, ignore_eos=True)
    with ThreadPoolExecutor() as pool:
        moving = begin_exec(server, pool)
        parking = pool.submit(server.cli, "park", "chat")
        wait_for(lambda: server.worker()["parked_regions"], "the park to begin")
        os.kill(pid, signal.SIGCONT)
        assert len(stream.finish().token_ids) == 700
        parking.result()
        moving.result()


def test_it_gives_way_to_a_reload_that_comes_meanwhile(program, little, tmp_path):
    server = program(settings={"drain_timeout": "1h"}, recovery=["cold"])
    pid = server.wait()
    with ThreadPoolExecutor() as pool:
        hang_a_request(server, pool)
        moving = begin_exec(server, pool, expect=1)
        write_config(tmp_path / "stoker.toml", {"app": little | {"recovery": ["cold"], "replicas": 2}})
        os.kill(server.pid, signal.SIGHUP)
        assert "a reload has come" in moving.result().stderr
        server.wait(active=2)
        os.kill(pid, signal.SIGKILL)


def test_a_file_that_is_edited_meanwhile_does_not_reach_the_next_supervisor(program, tmp_path):
    server = program(settings={"drain_timeout": "1h"}, recovery=["cold"])
    pid = server.wait()
    with ThreadPoolExecutor() as pool:
        hang_a_request(server, pool)
        moving = begin_exec(server, pool)
        (tmp_path / "stoker.toml").write_text("[workers.half")
        os.kill(pid, signal.SIGKILL)
        moving.result()
    assert server.get()
    assert "stoker.toml:1" in server.cli("reload", expect=2).stderr
