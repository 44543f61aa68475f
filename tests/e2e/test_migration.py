"""Moving workers: the built-in engine between real devices, and programs between fake GPUs."""

import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.models import seeded_model, stoker_model
from support.server import is_running, wait_for, write_config
from support.streams import Stream

PAGE = 64
PROMPT = random.Random(0).choices(range(10, 1000), k=5 * PAGE + 7)
TWO_DEVICES = {"cpu_devices": ["256MiB", "256MiB"]}


@pytest.fixture
def chat(start, tmp_path):
    def chat(settings=TWO_DEVICES, env=None, others=None, **keys):
        workers = {"chat": {"model": seeded_model(), "device": "cpu:0", "threads": 1} | keys} | (others or {})
        return start("run", "-c", write_config(tmp_path / "stoker.toml", workers, **settings), env=env)

    return chat


def devices(worker):
    return {worker["device"], *(each["device"] for each in worker["instances"] + worker["regions"])}


def streams_across(server, move, tokens):
    """Runs 16 streams, and `move()` until one has begun and ended while all of them ran. Gives their tokens."""
    while True:
        streams = [
            Stream(server, prompt=[10 + i] * 70, max_tokens=tokens, ignore_eos=True, temperature=0) for i in range(16)
        ]
        for stream in streams:
            stream.wait_for_tokens(1)
        move()
        spanned = all(len(stream.token_ids) < tokens for stream in streams)
        answers = [stream.finish().token_ids for stream in streams]
        assert [len(answer) for answer in answers] == [tokens] * 16
        if spanned:
            return answers
        tokens *= 2


def test_sixteen_streams_cross_to_another_device_unchanged(chat):
    server = chat(standby=1)
    before = server.wait(standby=1)
    there = iter(["cpu:1", "cpu:0"] * 5)
    answers = streams_across(server, lambda: server.cli("migrate", "chat", "--to", next(there)), 600)
    assert not is_running(before)
    server.wait(standby=1)
    assert devices(server.worker()) == {server.events("migrated")[-1]["to"]}
    assert server.worker()["deaths"] == 0
    for i in (0, 7, 15):
        undisturbed = Stream(
            server, prompt=[10 + i] * 70, max_tokens=len(answers[i]), ignore_eos=True, temperature=0, cache_salt="apart"
        )
        assert undisturbed.finish().token_ids == answers[i]


@pytest.mark.gpu
def test_sixteen_streams_cross_into_new_regions_on_the_same_card(engine):
    server = engine("cuda:0")
    before = server.wait()
    streams_across(server, lambda: server.cli("migrate", "chat", "--to", 0, "--force"), 3000)
    assert not is_running(before) and server.worker()["deaths"] == 0


@pytest.mark.gpu
def test_from_the_gpu_to_the_cpu_and_back(engine):
    server = engine("cuda:0")
    answer = server.text(PROMPT), server.text(PROMPT)
    stream = Stream(server, prompt="A", max_tokens=4000, ignore_eos=True)
    for device in ("cpu", "cuda:0"):
        assert devices(server.ask("migrate", "chat", "--to", device)) == {device}
        assert server.cached_tokens(PROMPT) == 5 * PAGE
    assert len(stream.finish().token_ids) == 4000
    assert server.text(PROMPT) == answer[1]


def test_the_prefix_cache_and_the_routes_come_along(chat):
    server = chat(replicas=2, recovery=["snapshot"])
    answer = server.text(PROMPT)
    server.wait(active=2)
    assert len(server.ask("migrate", "chat", "--to", "cpu:1")["instances"]) == 2
    assert server.cached_tokens(PROMPT) == 5 * PAGE
    assert server.kill_worker()["route"] == "snapshot"
    assert server.text(PROMPT) == answer
    server.cli("stop", "chat")
    assert devices(server.ask("start", "chat")) == {"cpu:1"}
    assert len(server.snapshots()) == 1


def test_a_smaller_device_gets_the_most_recent_prefixes(chat):
    model = stoker_model(seeded_model())
    small = model["weights_bytes"] + 16 * model["page_bytes"]
    server = chat({"cpu_devices": ["64MiB", small]}, max_context=7 * PAGE, recovery=["cold"])
    prompts = [[20 + i, *PROMPT] for i in range(6)]
    answers = [server.text(prompt) for prompt in prompts]
    assert server.ask("migrate", "chat", "--to", "cpu:1")["kv"]["pages"] < 16
    assert (server.cached_tokens(prompts[-1]), server.cached_tokens(prompts[0])) == (5 * PAGE, 0)
    assert [server.text(prompt) for prompt in prompts] == answers


@pytest.mark.parametrize(
    ("target", "code", "cause"),
    [
        ("cpu:2", 2, "no device cpu:2"),
        ("99", 2, "no device cuda:99"),
        ("auto", 2, "name the device"),
        ("gpu0", 2, "is not a device"),
        ("cpu:0", 2, "already"),
        ("cpu:1", 1, "is free there"),
    ],
)
def test_a_bad_target_is_refused_before_anything_is_touched(chat, target, code, cause):
    server = chat({"cpu_devices": ["64MiB", "64KiB"]}, recovery=["cold"])
    pid = server.wait()
    assert cause in server.cli("migrate", "chat", "--to", target, expect=code).stderr
    assert server.wait() == pid and not server.driver_helpers("stoker-copier")


@pytest.mark.parametrize("program", ["stoker-copier", "stoker-worker"])
def test_after_a_death_at_each_step_it_serves_where_it_was(chat, fuses, program):
    server = chat(env=fuses.env, recovery=["cold"])
    answer = server.text(PROMPT)
    outcomes = []

    def migrate(blown):
        here, pid = server.worker()["device"], server.wait()
        there = "cpu:1" if here == "cpu:0" else "cpu:0"
        moved = server.cli("migrate", "chat", "--to", there, expect=None).returncode == 0
        outcomes.append(moved)
        assert moved or (blown() and server.wait() == pid)
        assert devices(server.worker()) == {there if moved else here}

    def check():
        assert (server.cached_tokens(PROMPT), server.text(PROMPT)) == (5 * PAGE, answer)

    fuses.at_each_message(program, check, migrate)
    check()
    assert outcomes.count(False) >= 2 and outcomes[-1]


@pytest.mark.parametrize("interruption", ["kill the source", "stop"])
def test_a_migration_can_be_interrupted(chat, interruption):
    server = chat(recovery=["cold"])
    answer, source = server.text(PROMPT), server.wait()
    os.kill(source, signal.SIGSTOP)
    stream = Stream(server, prompt=PROMPT, max_tokens=16, ignore_eos=True, temperature=0)
    wait_for(lambda: server.worker()["requests"]["waiting"], "the request")
    with ThreadPoolExecutor() as pool:
        moving = pool.submit(server.cli, "migrate", "chat", "--to", "cpu:1", expect=None)
        if interruption == "stop":
            wait_for(lambda: server.worker()["device"] == "cpu:1", "the hand-over")
            server.cli("stop", "chat")
            moving.result()
            server.cli("start", "chat")
        else:
            os.kill(source, signal.SIGKILL)
            assert moving.result().returncode == 0
    assert "".join(choice["text"] for choice in stream.finish().choices()) == answer
    server.wait(without=[source])
    assert (devices(server.worker()), server.text(PROMPT)) == ({"cpu:1"}, answer)


def test_drain_empties_a_device_of_serving_and_parked_workers(chat, little):
    keys = {"model": seeded_model(), "device": "cpu:0", "threads": 1, "recovery": ["cold"], "kv_cache": "4MiB"}
    others = {"asleep": keys, "app": little | {"device": "cpu:0", "path_prefix": "/app"}}
    server = chat(others=others, recovery=["cold"], kv_cache="4MiB")
    birth = server.get("/app")["birth"]
    server.cached_tokens(PROMPT, model="asleep")
    server.cli("park", "asleep")
    moved = server.ask("drain", "cpu:0")["moved"]
    assert moved == [{"worker": name, "to": "cpu:1"} for name in ("chat", "asleep", "app")]
    assert server.states() == {"chat": "ready", "asleep": "parked", "app": "ready"}
    assert (server.cached_tokens(PROMPT, model="asleep"), server.get("/app")["birth"]) == (5 * PAGE, birth)
    assert all(devices(worker) == {"cpu:1"} for worker in server.ask("status")["workers"])


@pytest.mark.parametrize(("gpus", "peers"), [(2, "1"), (4, "0"), (8, "1")])
def test_a_program_moves_by_the_drivers_remapping(on_fake_gpus, fake_host, gpu_program, gpus, peers):
    server = on_fake_gpus(
        {"app": gpu_program(50, 20, device="cuda:1", recovery=["snapshot"], slabs=False)}, gpus, FAKE_CUDA_PEERS=peers
    )
    expected, here = server.get(), 1
    for target in (gpus - 1 if gpus > 2 else 0, 1, 0):
        server.cli("migrate", "app", "--to", target if target else fake_host.uuid(target))
        expected |= {"gpu": fake_host.uuid(target), "calls": expected["calls"] + 1, "count": expected["count"] + 1}
        assert server.get() == expected
        assert devices(server.worker()) == {f"cuda:{target}"}
        wait_for(lambda left=here: fake_host.used_mib(left) == 0, "the source to be free")
        assert fake_host.used_mib(target) == 74
        here = target
    assert ("through the host" in server.log()) == (peers == "0")
    # The snapshot was taken on another GPU.
    assert server.kill_worker()["route"] == "snapshot" and server.get()["gpu"] == fake_host.uuid(0)
    assert not server.events("set_aside")


def test_a_move_names_the_gpus_that_are_hidden_from_the_supervisor_too(on_fake_gpus, fake_host, gpu_program):
    visible = f"{fake_host.uuid(3)},{fake_host.uuid(1)}"
    server = on_fake_gpus({"app": gpu_program(recovery=["snapshot"])}, 4, CUDA_VISIBLE_DEVICES=visible)
    before = server.get()
    server.cli("reload", "--exec")
    server.cli("migrate", "app", "--to", 1)
    assert server.get() == before | {"gpu": fake_host.uuid(1), "calls": 2}
    assert server.kill_worker()["route"] == "snapshot" and server.get()["gpu"] == fake_host.uuid(1)


def test_before_driver_580_a_program_comes_back_only_on_its_own_gpu(on_fake_gpus, gpu_program):
    first = on_fake_gpus({"app": gpu_program(recovery=["snapshot"])}, 2, FAKE_CUDA_DRIVER="570")
    pid = first.wait()
    assert "driver 580 or later" in first.cli("migrate", "app", "--to", 1, expect=2).stderr
    assert first.wait() == pid and first.kill_worker()["route"] == "snapshot"
    first.close()
    second = on_fake_gpus({"app": gpu_program(recovery=["snapshot"], device="cuda:1")}, 2)
    second.wait()
    assert "driver 580 or later" in second.worker()["last_recovery"]["skipped"]["snapshot"]
    assert not second.events("set_aside")


def test_a_program_that_cannot_be_checkpointed_starts_anew_on_its_moved_regions(on_fake_gpus, fake_host, gpu_program):
    server = on_fake_gpus({"app": gpu_program(50, 20, recovery=["cold"])}, 2)
    before = server.get()
    (fake_host.faults / "cuCheckpointProcessCheckpoint").write_text("fail 999")
    server.cli("migrate", "app", "--to", 1)
    after = server.get()
    assert after["birth"] != before["birth"]
    assert (after["secret"], after["count"], after["gpu"]) == (before["secret"], 2, fake_host.uuid(1))
    wait_for(lambda: fake_host.used_mib(0) == 0, "the source to be free")


@pytest.mark.parametrize("call", ["cuMemCreate", "cuCheckpointProcessRestore", "cuCheckpointProcessUnlock"])
def test_a_program_whose_move_fails_recovers_where_it_was(on_fake_gpus, fake_host, gpu_program, call):
    server = on_fake_gpus({"app": gpu_program(50, 20, recovery=["cold"])}, 2)
    secret = server.get()["secret"]
    (fake_host.faults / call).write_text("fail 999")
    done = threading.Event()

    def keep_asking():
        counts = [server.get()["count"]]
        while not done.is_set():
            counts.append(server.get()["count"])
        return counts

    with ThreadPoolExecutor() as pool:
        client = pool.submit(keep_asking)
        try:
            assert "CUDA error 999" in server.cli("migrate", "app", "--to", 1, expect=1).stderr
        finally:
            done.set()
        counts = client.result()
    assert counts == list(range(2, len(counts) + 2))
    assert (server.get()["secret"], server.get()["gpu"]) == (secret, fake_host.uuid(0))
    wait_for(lambda: fake_host.used_mib(1) == 0, "the target to be free")


def test_a_program_is_not_moved_where_it_cannot_go(on_fake_gpus, gpu_program):
    workers = {"app": gpu_program(500), "other": gpu_program(500, device="cuda:1", pinned=True)}
    server = on_fake_gpus({name: keys | {"recovery": ["cold"]} for name, keys in workers.items()}, 2)
    pid = server.wait(name="app")
    server.wait(name="other")
    assert "one type" in server.cli("migrate", "app", "--to", "cpu", expect=2).stderr
    assert "cuda:0 is not empty" in server.cli("drain", 0, expect=1).stderr
    assert server.wait(name="app") == pid
    server.cli("park", "app")
    assert "once others are parked" in server.cli("drain", 0, expect=1).stderr


def test_a_worker_whose_gpu_disappears_comes_back_on_another(on_fake_gpus, fake_host, gpu_program):
    server = on_fake_gpus({"app": gpu_program(8, 20), "other": gpu_program(device="cuda:2", path_prefix="/other")}, 3)
    pid = server.wait(name="app")
    server.wait(name="other")
    (fake_host.faults / "lost").write_text("0")
    os.kill(pid, signal.SIGKILL)
    server.recovery_from(pid)
    assert fake_host.uuid(0) in server.events("gpu_lost")[0]["message"]
    assert [worker["device"] for worker in server.ask("status")["workers"]] == ["cuda:0", "cuda:1"]  # as now numbered
    assert server.get("/other")["gpu"] == fake_host.uuid(2)
