"""More models than fit: on a CPU device with a budget, and on a fake GPU."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.models import seeded_model, stoker_model
from support.server import wait_for, write_config
from support.slabs import slab_program
from support.stand_in import PYTHON_PATH
from support.streams import Stream

KV_PAGES = 40


@pytest.fixture
def crowd(start, tmp_path):
    """Starts workers with these names and keys, on a device that has room for `fit` of them."""

    def crowd(workers, fit, **options):
        model = stoker_model(seeded_model())
        kv_cache = KV_PAGES * model["page_bytes"]
        keys = {"model": seeded_model(), "device": "cpu:0", "threads": 1, "kv_cache": kv_cache, "recovery": ["cold"]}
        budget = int((fit + 0.5) * (model["weights_bytes"] + kv_cache))
        workers = {name: keys | own for name, own in workers.items()}
        server = start("run", "-c", write_config(tmp_path / "stoker.toml", workers, cpu_devices=[budget]), **options)
        wait_for(lambda: set(server.states().values()) <= {"parked", "ready"}, "all to have started")
        server.budget = budget
        return server

    return crowd


def awake(server):
    workers = server.ask("status")["workers"]
    assert sum(region["bytes"] for worker in workers for region in worker["regions"]) <= server.budget
    return "".join(worker["name"] for worker in workers if worker["state"] == "ready")


def test_the_least_recently_used_makes_room(crowd):
    server = crowd({"a": {}, "b": {}, "c": {}}, fit=2)
    answer = server.text(model="a")
    for name, expected in [("b", "ab"), ("c", "bc"), ("b", "bc"), ("a", "ab"), ("c", "ac")]:
        assert server.text(model=name) == answer
        assert awake(server) == expected
    assert server.worker("b")["last_park"]["cause"] == "room"


def test_a_pinned_worker_stays(crowd):
    server = crowd({"a": {"pinned": True}, "b": {}, "c": {}}, fit=2)
    for name in "bcb":
        server.text(model=name)
        assert awake(server) == "a" + name
    assert server.worker("a")["parks"] == 0


def test_a_worker_in_mid_request_finishes_it_first(crowd):
    server = crowd({"a": {}, "b": {}}, fit=1)
    server.text(model="a")
    pid = server.wait(name="a")
    os.kill(pid, signal.SIGSTOP)
    stream = Stream(server, model="a", prompt="A", max_tokens=200, ignore_eos=True)
    wait_for(lambda: server.worker("a")["requests"]["waiting"], "the request")
    other = Stream(server, model="b", prompt="A", max_tokens=5, ignore_eos=True)
    wait_for(lambda: server.states() == {"a": "ready", "b": "waking"}, "b to want the device")
    os.kill(pid, signal.SIGCONT)
    assert (len(stream.finish().token_ids), len(other.finish().token_ids)) == (200, 5)
    assert awake(server) == "b"


def test_workers_in_demand_take_turns_without_thrashing(crowd):
    server = crowd({"a": {}, "b": {}, "c": {}}, fit=1)
    answer = server.text(model="a")
    enough = threading.Event()

    def keep_asking(name):
        count = 0
        while not enough.is_set():
            assert server.text(model=name) == answer
            count += 1
        return count

    with ThreadPoolExecutor(9) as pool:
        clients = [pool.submit(keep_asking, name) for name in "abc" * 3]  # so that none is ever idle
        try:
            wait_for(lambda: all(server.worker(name)["wakes"] >= 2 for name in "abc"), "two turns each")
        finally:
            enough.set()
        requests = sum(client.result() for client in clients)
    wakes = [server.worker(name)["wakes"] for name in "abc"]
    assert max(wakes) - min(wakes) <= 2
    assert requests > 6 * sum(wakes)  # thrashing would give each wake its three waiting requests


def test_a_worker_that_is_parking_by_itself_when_its_room_is_wanted_blocks_nobody(crowd, fuses):
    server = crowd({"a": {"park_after": "1ms"}, "b": {}}, fit=1, env=fuses.env)
    for name in "ab":
        server.cli("stop", name)
    server.cli("start", "b")
    server.cli("park", "b")
    stall = fuses.folder / "stoker-copier.stall"
    stall.touch()
    server.cli("start", "a")
    wait_for(stall.read_text, "a to be copying its regions")
    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(server.text, model="b")]
        wait_for(lambda: server.states()["b"] == "waking", "b to want the device")
        waiting.append(pool.submit(server.text, model="a"))
        stall.unlink()
        assert waiting[0].result() == waiting[1].result()


def test_a_load_that_is_tried_again_takes_back_the_room_that_it_has_lost(crowd, fuses):
    server = crowd({"a": {"restart_backoff": "2s"}, "b": {}}, fit=1, env=fuses.env)
    server.cli("stop", "a")
    server.cli("park", "b")
    with ThreadPoolExecutor() as pool:
        with fuses.at_every_message("stoker-worker"):
            starting = pool.submit(server.cli, "start", "a")
            wait_for(lambda: server.states()["a"] == "backoff", "a to have failed twice")
        answer = server.text(model="b")
        starting.result()
    assert server.text(model="a") == answer and awake(server) == "a"


def test_a_model_beyond_the_budget_says_so(start, tmp_path):
    workers = {"chat": {"model": seeded_model(), "device": "cpu:0"}}
    server = start("run", "-c", write_config(tmp_path / "stoker.toml", workers, cpu_devices=["64KiB"]))
    assert "too little memory on cpu:0" in wait_for(lambda: server.events("failed"), "the failure")[0]["message"]


@pytest.mark.parametrize("sizes", [(500, None), (100, 400)])
def test_programs_swap_on_a_gpu(on_fake_gpus, fake_host, gpu_program, tmp_path, sizes):
    workers = {"a": gpu_program(*sizes, path_prefix="/a", recovery=["cold"], slabs=len(sizes) == 1)}
    server = on_fake_gpus(workers)
    births = {"a": server.get("/a")["birth"]}
    # Its size is not known until it has run, so it first fails for lack of memory.
    workers["b"] = workers["a"] | {"path_prefix": "/b"}
    write_config(tmp_path / "stoker.toml", workers)
    server.cli("reload")
    births["b"] = server.get("/b")["birth"]
    for calls in (2, 3):
        for name, birth in births.items():
            answer = server.get(f"/{name}")
            assert (answer["birth"], answer["calls"]) == (birth, calls)
            assert fake_host.used_mib() < 520


@pytest.mark.parametrize("grown", [False, True])
def test_programs_with_slabs_swap_on_a_gpu(on_fake_gpus, fake_host, tmp_path, grown):
    """A program that has grown since its warm-up needs its new size to wake."""
    workers = {"a": slab_program(30 if grown else 402, path_prefix="/a")}
    server = on_fake_gpus(workers)
    if grown:
        server.get("/a/allocate/372")
        server.cli("park", "a")
    server.get("/a/write/cache/a")
    workers["b"] = slab_program(402, path_prefix="/b")
    write_config(tmp_path / "stoker.toml", workers)
    server.cli("reload")
    server.get("/b/write/cache/b")
    for name, other in ["ab", "ba", "ab"]:
        answer = server.get(f"/{name}")
        assert (answer["cache"], answer["weights"]) == (name, answer["birth"])
        assert (server.states()[other], fake_host.used_mib()) == ("parked", 402)


def test_a_worker_whose_request_outlasts_a_drain_is_not_drained_again_meanwhile(crowd):
    server = crowd({"a": {"hold_timeout": "2s", "replicas": 2}, "b": {}}, fit=1)
    server.cli("wake", "a")
    pid = server.wait(active=2, name="a")
    os.kill(pid, signal.SIGSTOP)
    stream = Stream(server, model="a", prompt="A", max_tokens=200, ignore_eos=True)
    wait_for(lambda: server.worker("a")["requests"]["waiting"], "the request")
    other = Stream(server, model="b", prompt="A", max_tokens=5, ignore_eos=True)
    wait_for(lambda: "the workers there are in use" in server.log(), "b to have waited for some seconds")
    os.kill(pid, signal.SIGCONT)
    assert (len(stream.finish().token_ids), len(other.finish().token_ids)) == (200, 5)
    assert len(server.events("park_failed")) == 1


def test_a_reload_that_leaves_no_room_for_a_twin_replaces_the_worker(crowd, tmp_path):
    server = crowd({"a": {}}, fit=1)
    answer = server.text()
    config = tmp_path / "stoker.toml"
    config.write_text(config.read_text() + "max_sequences = 7\n")
    assert server.ask("reload")["changed"] == ["a"]
    assert server.text() == answer


def test_a_programs_regions_count_against_a_cpu_budget(start, tmp_path):
    script = "import signal, stoker; stoker.Region('r', 40 << 20).commit(); stoker.warm(); print('up'); signal.pause()"
    keys = {"command": [sys.executable, "-S", "-c", script], "env": {"PYTHONPATH": PYTHON_PATH}, "device": "cpu:0"}
    keys |= {"ready": {"log": "up"}, "recovery": ["cold"]}
    server = start("run", "-c", write_config(tmp_path / "stoker.toml", {"a": keys, "b": keys}, cpu_devices="50MiB"))
    wait_for(lambda: sorted(server.states().values()) == ["parked", "ready"], "one to make way for the other")
    assert "10.0 MiB left of its budget" in server.log()


def test_programs_that_all_run_out_of_memory_half_loaded_start_in_turn(start, tmp_path):
    script = f"""
import pathlib, signal, stoker, sys, time
loaded = pathlib.Path({str(tmp_path)!r})
stoker.Region("first", 20 << 20).commit()
(loaded / f"{{sys.argv[1]}}.half").touch()
while len(list(loaded.glob("*.half"))) < 2:
    time.sleep(0.01)
stoker.Region("second", 20 << 20).commit()
stoker.warm()
print("up")
signal.pause()
"""
    keys = {"env": {"PYTHONPATH": PYTHON_PATH}, "device": "cpu:0", "ready": {"log": "up"}, "recovery": ["cold"]}
    workers = {name: keys | {"command": [sys.executable, "-S", "-c", script, name]} for name in "ab"}
    server = start("run", "-c", write_config(tmp_path / "stoker.toml", workers, cpu_devices="50MiB"))
    wait_for(lambda: sorted(server.states().values()) == ["parked", "ready"], "both to have started")
