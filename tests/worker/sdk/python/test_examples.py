"""The programs in examples."""

import socket
import sys

import httpx
import pytest
from support.driver import DriverShell
from support.models import seeded_model
from support.paths import HAS_GPU, ROOT
from support.stand_in import StandIn

EXAMPLES = ROOT / "examples"
PROMPT = "The capital of France is"


def snapshot_round_trip(link, process):
    link.detach()
    with DriverShell({}) as driver:
        for verb in "checkpoint", "restore":
            driver.on(verb, *([process] if HAS_GPU else []))
    link.attach()


def start_regions_server(supervisor, model, *options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    link = supervisor.link()
    process = link.start([sys.executable, "-B", EXAMPLES / "regions_server.py", model, "--port", str(port), *options])
    link.expect("Warm", timeout=240)
    return link, process, httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)


def complete(client):
    return client.post("/v1/completions", json={"prompt": PROMPT, "max_tokens": 8}).json()["choices"][0]["text"]


@pytest.mark.slow
def test_the_regions_server_answers_alike_after_a_snapshot_and_from_a_region_that_exists(smollm):
    with StandIn() as supervisor:
        link, process, client = start_regions_server(supervisor, smollm)
        answer = complete(client)
        assert "Paris" in answer
        assert client.get("/health").status_code == 200
        for body in [b"{", b"[]", b'{"prompt": ""}', b'{"prompt": "a", "max_tokens": 5000}']:
            assert client.post("/v1/completions", content=body).status_code == 400
        snapshot_round_trip(link, process)
        assert complete(client) == answer
        process.kill()
        assert complete(start_regions_server(supervisor, smollm)[2]) == answer


@pytest.mark.gpu
@pytest.mark.slow
def test_compiled_graphs_survive_a_snapshot():
    with StandIn() as supervisor:
        link, process, client = start_regions_server(supervisor, seeded_model(), "--compile", "--max-context", "128")
        answer = complete(client)
        snapshot_round_trip(link, process)
        assert answer and complete(client) == answer


@pytest.mark.slow
def test_the_consumer_sees_what_the_producer_writes():
    with StandIn() as supervisor:
        producer_link, consumer_link = supervisor.link(), supervisor.link()
        consumer = consumer_link.start([sys.executable, EXAMPLES / "kv_consumer.py"])
        producer = producer_link.start([sys.executable, EXAMPLES / "kv_producer.py"])
        producer_link.expect("Warm")
        snapshot_round_trip(producer_link, producer)
        assert consumer.stdout.readline() == "ready\n"
        position = 0
        while position < 3:
            _, position, _, value = (
                int(word) if word.isdigit() else word for word in consumer.stdout.readline().split()
            )
            assert value == position
