"""Parking and waking: of the built-in engine on real devices, and of programs on fake GPUs too."""

import os
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.gpu import used_gpu_mib
from support.models import seeded_model, stoker_model
from support.scarcity import ScarceRam, small_disk
from support.server import is_running, wait_for, write_config
from support.streams import Stream

PAGE = 64
PROMPT = random.Random(0).choices(range(10, 1000), k=5 * PAGE + 7)


def places(worker):
    return {copy["name"]: copy["in"] for copy in worker["parked_regions"]}


def test_a_request_wakes_the_same_process_with_its_prefix_cache(engine, device):
    server = engine(device, replicas=2, standby=1)
    server.text(PROMPT)
    answer = server.text(PROMPT)  # from the prefix cache, as a GPU may round the whole prompt differently
    server.wait(active=2, standby=1)
    pids = server.pids()
    for _ in range(2):
        worker = server.ask("park", "chat")
        assert (worker["state"], worker["regions"]) == ("parked", [])
        assert server.pids(state="parked") == pids and len(worker["instances"]) == 2
        assert places(worker) == {"weights": "memory", "kv": "memory"}
        assert server.http.get("/health").status_code == 200
        assert server.cached_tokens(PROMPT) == 5 * PAGE
        assert server.text(PROMPT) == answer
        server.wait(active=2, standby=1)
        assert server.pids() == pids
    worker = server.worker()
    assert (worker["last_recovery"]["cause"], worker["last_recovery"]["route"]) == ("wake", "parked")
    assert (worker["parks"], worker["wakes"], worker["deaths"]) == (2, 2, 0)


def test_of_the_kv_cache_only_pages_in_use_are_copied(engine):
    server = engine()
    server.wait()
    sizes = {region["name"]: region["bytes"] for region in server.worker()["regions"]}
    page_bytes = sizes["kv"] // (server.worker()["kv"]["pages"] + 2)
    for pages in (0, 5):
        server.cli("park", "chat")
        assert server.ask("wake", "chat")["last_recovery"]["regions"]["bytes"] == sizes["weights"] + pages * page_bytes
        server.text(PROMPT)


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_a_parked_worker_leaves_only_the_copiers_context_on_the_card(engine):
    idle = used_gpu_mib()
    server = engine("cuda:0")
    server.text()
    assert used_gpu_mib() > idle + 2048
    server.cli("park", "chat")
    wait_for(lambda: used_gpu_mib() < idle + 600, "the memory to be free", 5)
    print("the copier's context, MiB:", used_gpu_mib() - idle)
    server.cli("stop", "chat")
    wait_for(lambda: used_gpu_mib() < idle + 32, "the copier to end", 5)


def test_a_park_waits_for_a_stream_and_gives_up_rather_than_cut_it(engine):
    server = engine(settings={"drain_timeout": "200ms"})
    pid = server.wait()
    os.kill(pid, signal.SIGSTOP)
    stream = Stream(server, prompt="A", max_tokens=300, ignore_eos=True)
    wait_for(lambda: server.worker()["requests"]["waiting"], "the request")
    assert "1 of its requests had not ended after 200 ms" in server.cli("park", "chat", expect=1).stderr
    os.kill(pid, signal.SIGCONT)
    assert len(stream.finish().token_ids) == 300
    assert server.worker()["state"] == "ready"


def test_no_request_is_lost_among_parks(engine):
    server = engine(park_after="1ms", recovery=["cold"])
    answer = server.text()
    pauses = random.Random(1)

    def ask(_):
        wait_for(lambda: pauses.random() < 0.2 or server.worker()["state"] != "ready", "a moment")
        return server.text()

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(ask, range(100))) == {answer}
    assert server.worker()["parks"] > 3 and server.worker()["deaths"] == 0
    wait_for(lambda: server.worker()["state"] == "parked", "the idle worker to park")
    assert server.worker()["last_park"]["cause"] == "idle"


def test_commands_work_on_a_parked_worker(engine):
    server = engine()
    answer = server.text()
    for command in (["park", "chat"], ["restart", "chat"], ["snapshot", "create", "chat"], ["start", "chat"]):
        server.cli("park", "chat")
        server.cli(*command)
    server.cli("park", "chat")
    assert server.ask("scale", "chat", 2)["state"] == "parked"
    assert server.text() == answer
    server.wait(active=2)
    server.cli("park", "chat")
    pids = server.pids(state="parked")
    assert server.ask("stop", "chat")["parked_regions"] == []
    assert not any(map(is_running, pids))
    for command in ("park", "wake"):
        assert "start it first" in server.cli(command, "chat", expect=1).stderr


def test_past_the_budget_the_least_recently_used_go_to_disk(start, tmp_path):
    keys = {"model": seeded_model(), "device": "cpu", "threads": 1, "recovery": ["cold"]}
    workers = dict.fromkeys("abc", keys)
    server = start("run", "-c", write_config(tmp_path / "stoker.toml", workers))
    answer = server.text(model="a")
    weights = next(region["bytes"] for region in server.worker("a")["regions"] if region["name"] == "weights")
    write_config(tmp_path / "stoker.toml", workers, park_memory=weights * 5 // 2)
    server.cli("reload")
    for name in "bac":
        server.cli("park", name)
    assert [places(server.worker(name))["weights"] for name in "abc"] == ["memory", "disk", "memory"]
    assert [server.text(model=name) for name in "abc"] == [answer] * 3


def test_with_no_budget_the_process_falls_back_to_its_snapshot(engine):
    server = engine(settings={"park_memory": 0}, recovery=["snapshot"])
    server.cached_tokens(PROMPT)
    worker = server.ask("park", "chat")
    assert (places(worker), worker["instances"]) == ({"weights": "disk"}, [])
    assert server.cached_tokens(PROMPT) == 0
    assert server.worker()["last_recovery"]["route"] == "snapshot"


@pytest.mark.parametrize("limit", ["park_memory", "the host"])
def test_a_cache_that_does_not_fit_in_ram_keeps_its_most_recent_prefixes(engine, device, tmp_path, limit):
    model = stoker_model(seeded_model("tiny-llama" if device == "cpu" else "smollm2-135m"))
    ram, room = ScarceRam(tmp_path / "meminfo", 1 << 34), 8 * model["page_bytes"]
    server = engine(
        device,
        settings={"park_memory": model["weights_bytes"] + room} if limit == "park_memory" else {},
        options={"wrapper": ram.wrapper + small_disk(tmp_path / "state/parked", "4k")},
        recovery=["cold"],
    )
    server.wait()
    server.cli("park", "chat")  # which finds room for the weights
    prompts = [[20 + i, *PROMPT] for i in range(6)]
    for prompt in prompts:
        server.text(prompt)
    answer = server.text(prompts[-1])
    if limit == "the host":
        ram.leave(room * 4 // 3)
    assert places(server.ask("park", "chat")) == {"weights": "memory", "kv": "memory"}
    ram.leave(1 << 34)
    assert (server.cached_tokens(prompts[-1]), server.cached_tokens(prompts[0])) == (5 * PAGE, 0)
    assert server.text(prompts[-1]) == answer


@pytest.mark.parametrize("exec_meanwhile", [False, True])
def test_a_parked_cache_makes_way_for_another_workers_weights(serving, tiny_engine, tmp_path, exec_meanwhile):
    model = stoker_model(seeded_model())
    budget = 2 * model["weights_bytes"] + 2 * model["page_bytes"]
    options = {"wrapper": small_disk(tmp_path / "state/parked", "4k")}
    server = serving(dict.fromkeys("ab", tiny_engine), options, park_memory=budget)
    answer = server.text(PROMPT, model="a")
    assert places(server.ask("park", "a")) == {"weights": "memory", "kv": "memory"}
    assert places(server.ask("park", "b")) == places(server.worker("a")) == {"weights": "memory"}
    if exec_meanwhile:
        server.cli("reload", "--exec")
    assert (server.cached_tokens(PROMPT, model="a"), server.text(PROMPT, model="a")) == (0, answer)


def test_a_parked_command_on_the_cpu_keeps_its_process_only_without_a_snapshot(serving, little):
    keys = {"kept": {"recovery": ["cold"]}, "ended": {"recovery": ["parked", "snapshot"]}}
    server = serving({name: little | own | {"path_prefix": f"/{name}"} for name, own in keys.items()})
    births = {name: server.get(f"/{name}")["birth"] for name in keys}
    server.wait(parked=1, name="ended")
    assert len(server.ask("park", "kept")["instances"]) == 1
    assert server.ask("park", "ended")["instances"] == []
    assert "goodbye" in server.cli("logs", "ended").stdout
    assert {name: server.get(f"/{name}")["birth"] for name in keys} == births
    assert server.worker("ended")["last_recovery"]["route"] == "snapshot"


def test_the_regions_of_a_parked_command_on_the_cpu_wait_on_disk(serving, gpu_program):
    server = serving({"app": gpu_program(8, 20, device="cpu")})
    before = server.get()
    worker = server.ask("park", "app")
    assert (places(worker), worker["instances"]) == ({"secret": "disk", "count": "disk"}, [])
    assert server.get() == before | {"count": 2}


def test_a_full_disk_leaves_the_worker_serving(engine, tmp_path):
    wrapper = small_disk(tmp_path / "state/parked")
    server = engine(settings={"park_memory": 0}, options={"wrapper": wrapper}, recovery=["cold"])
    pid, answer = server.wait(), server.text()
    assert "No space left" in server.cli("park", "chat", expect=1).stderr
    assert (server.wait(), server.text()) == (pid, answer)


def test_a_process_that_dies_while_parked_costs_only_the_route(engine, device):
    server = engine(device, recovery=["snapshot"])
    server.cached_tokens(PROMPT)
    server.cli("park", "chat")
    os.kill(server.pids(state="parked")[0], signal.SIGKILL)
    wait_for(lambda: server.events("death"), "the death")
    assert server.cached_tokens(PROMPT) == 5 * PAGE
    assert server.worker()["last_recovery"]["route"] == "snapshot"


@pytest.mark.parametrize("program", ["stoker-copier", "stoker-worker"])
def test_a_death_at_each_step_of_a_park_or_wake_loses_nothing(engine, fuses, program):
    server = engine(options={"env": fuses.env}, restart_limit=100, restart_backoff=0)
    answer = server.text(PROMPT)
    snapshots = server.snapshots()

    def check(_=None):
        assert server.cached_tokens(PROMPT) == 5 * PAGE
        assert server.text(PROMPT) == answer

    def afresh():
        check()
        server.cli("stop", "chat")
        server.cli("start", "chat")
        server.text(PROMPT)

    assert fuses.at_each_message(program, afresh, lambda _: server.cli("park", "chat", expect=None)) >= 1
    assert fuses.at_each_message(program, lambda: server.cli("park", "chat"), check) >= 2
    assert server.snapshots() == snapshots


@pytest.mark.parametrize("region_mib", [None, 100])
def test_a_program_parks_to_no_gpu_memory_and_wakes_as_it_was(on_fake_gpus, fake_host, gpu_program, region_mib):
    server = on_fake_gpus({"app": gpu_program(50, region_mib, slabs=not region_mib)})
    before = server.get()
    assert fake_host.used_mib() >= 50 + (region_mib or 0)
    server.cli("park", "app")
    assert fake_host.used_mib() == 0
    assert server.get() == before | {key: before[key] + 1 for key in ("calls", "count") if key in before}


@pytest.mark.gpu
def test_a_program_parks_on_a_real_gpu(start, gpu_program, tmp_path):
    server = start("run", "-c", write_config(tmp_path / "stoker.toml", {"app": gpu_program(50, 100)}))
    before = server.get()
    server.cli("park", "app")
    assert server.get() == before | {"calls": 2, "count": 2}


def test_the_copier_pins_read_only_regions_once_and_again_after_its_death(on_fake_gpus, fake_host, gpu_program):
    server = on_fake_gpus({"app": gpu_program(8, 20, recovery=["cold"])})
    secret = server.get()["secret"]
    server.cli("park", "app")
    server.cli("wake", "app")
    (fake_host.faults / "cuMemHostRegister_v2").write_text("fail 0")
    pinned = fake_host.faults / "cuMemHostRegister_v2.reached"
    server.cli("park", "app")
    assert not pinned.exists()
    (copier,) = server.driver_helpers("stoker-copier")
    copier.kill()
    wait_for(pinned.exists, "the next copier to pin them, before any request")
    assert server.get()["secret"] == secret


def test_a_program_that_cannot_be_checkpointed_is_ended_and_keeps_its_regions(on_fake_gpus, fake_host, gpu_program):
    server = on_fake_gpus({"app": gpu_program(8, 20, recovery=["cold"])})
    before = server.get()
    (fake_host.faults / "cuCheckpointProcessCheckpoint").write_text("fail 801")
    assert server.ask("park", "app")["instances"] == []
    assert fake_host.used_mib() == 0
    after = server.get()
    assert (after["secret"], after["count"], after["calls"]) == (before["secret"], 2, 1)


@pytest.mark.parametrize("fault", ["fail 2", "hang"])
def test_regions_that_cannot_be_brought_back_are_made_anew(on_fake_gpus, fake_host, gpu_program, fault):
    server = on_fake_gpus({"app": gpu_program(8, 20, recovery=["cold"], driver_timeout="700ms")})
    before = server.get()
    server.cli("park", "app")
    copier = server.driver_helpers("stoker-copier")[0]
    (fake_host.faults / "cuMemCreate").write_text(fault)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.get)
        wait_for(lambda: server.events("regions_dropped"), "the supervisor to give up on them")
        (fake_host.faults / "cuMemCreate").unlink()
        assert answer.result()["secret"] != before["secret"]
    wait_for(lambda: not is_running(copier.pid), "the copier to end")


def test_a_wake_waits_for_memory_that_another_program_holds(on_fake_gpus, fake_host, gpu_program):
    server = on_fake_gpus({"app": gpu_program(400, hold_timeout="300ms")})
    server.wait()
    birth = server.get()["birth"]
    server.cli("park", "app")
    other = subprocess.Popen([*gpu_program(500)["command"][:3], "0", "500"], env=os.environ | fake_host.env)
    try:
        wait_for(lambda: fake_host.used_mib() == 500, "the other program")
        refusal = server.http.get("/")
        assert refusal.status_code == 503 and "other programs hold the rest" in server.cause_of(refusal.text)
        assert "needs 400.0 MiB" in server.cli("wake", "app", expect=1).stderr
        wait_for(lambda: server.worker()["state"] == "parked", "the wake to be given up")
    finally:
        other.kill()
        other.wait()
    server.cli("wake", "app")
    assert server.get()["birth"] == birth


def test_a_slow_move_to_disk_does_not_bring_back_older_bytes(on_fake_gpus, gpu_program, fuses):
    workers = {name: gpu_program(8, 20, path_prefix=f"/{name}", recovery=["cold"]) for name in "ab"}
    server = on_fake_gpus(workers, settings={"park_memory": "42MiB"}, **fuses.env)
    server.get("/b")
    server.get("/a")
    server.cli("park", "a")
    stall = fuses.folder / "stoker-copier.stall"  # of the CPU's copier, which writes to disk
    stall.touch()
    with ThreadPoolExecutor() as pool:
        parking = pool.submit(server.cli, "park", "b")
        wait_for(lambda: stall.read_text(), "the writable region of a to be on its way to disk")
        assert server.get("/a")["count"] == 2
        server.cli("park", "a")
        stall.unlink()
        parking.result()
    assert server.get("/a")["count"] == 3


def test_programs_that_start_together_are_each_charged_their_own_memory(on_fake_gpus, gpu_program, tmp_path):
    # Neither takes its memory until both have begun.
    script = 'touch "$0"; until [ -e a -a -e b ]; do sleep 0.01; done; "$@" & wait'
    workers = {name: gpu_program(300, path_prefix=f"/{name}", recovery=["cold"], pinned=True) for name in "ab"}
    for name, keys in workers.items():
        keys["command"] = ["sh", "-c", script, name, *keys["command"]]
    server = on_fake_gpus(workers)
    births = {name: server.get(f"/{name}")["birth"] for name in workers}
    for name, birth in births.items():
        server.cli("park", name)
        assert server.get(f"/{name}")["birth"] == birth


def test_a_copier_that_found_no_room_for_its_context_tries_again(on_fake_gpus, fake_host, gpu_program):
    server = on_fake_gpus({"app": gpu_program(8, 20, recovery=["cold"])}, 2)
    secret = server.get()["secret"]
    server.cli("park", "app")
    fault = fake_host.faults / "cuDevicePrimaryCtxRetain"
    fault.write_text("fail 2")
    server.cli("migrate", "app", "--to", 1)
    wait_for(fault.with_suffix(".reached").exists, "the new copier")
    fault.unlink()
    assert server.get()["secret"] == secret


def test_a_wake_that_must_load_changed_files_does_not_wait_for_its_own_turn(start, model_copy, tmp_path):
    keys = {"model": model_copy, "device": "cpu:0", "threads": 1, "recovery": ["cold"], "kv_cache": "1MiB"}
    config = write_config(
        tmp_path / "stoker.toml", {"a": keys | {"hold_timeout": "8s"}, "b": keys}, cpu_devices="64MiB"
    )
    server = start("run", "-c", config)
    answer = server.text(model="a")
    server.cli("park", "a")
    os.kill(server.pids(state="parked", name="a")[0], signal.SIGKILL)
    wait_for(lambda: server.events("death"), "the death")
    (model_copy / "config.json").touch()
    assert server.text(model="a") == answer
