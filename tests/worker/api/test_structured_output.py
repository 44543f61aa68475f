"""Answers under seeded schemas, from the real server, while its worker is killed."""

import json
import os
import signal

import jsonschema
import pytest
from support.models import seeded_model
from support.random_schemas import random_schema
from support.server import write_config
from support.streams import Stream

STREAMS_PER_KILL = 20


def ask(server, seed):
    return Stream(
        server,
        "/v1/chat/completions",
        messages=[{"role": "user", "content": "Describe a person in JSON."}],
        response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": random_schema(seed)}},
        temperature=1,
        seed=seed,
        max_tokens=800,
    )


def answers(server, seeds, kill):
    pid = server.wait()
    streams = [ask(server, seed) for seed in seeds]
    if kill:
        streams[-1].wait_for_tokens(2)
        os.kill(pid, signal.SIGKILL)
        server.recovery_from(pid)
    choices = [stream.finish().choices() for stream in streams]
    assert {each[-1]["finish_reason"] for each in choices} == {"stop"}
    return ["".join(choice["delta"]["content"] for choice in each) for each in choices]


def serve_and_check(start, folder, model, count):
    worker = {"model": model, "device": "cpu", "threads": 1, "recovery": ["cold"], "restart_limit": 100}
    server = start("run", "-c", write_config(folder / "stoker.toml", {"chat": worker}))
    texts = []
    for first in range(0, count, STREAMS_PER_KILL):
        texts += answers(server, range(first, min(first + STREAMS_PER_KILL, count)), kill=True)
    for seed, text in enumerate(texts):
        schema = random_schema(seed)
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    return server, texts


def test_noise_is_valid_and_the_same_with_and_without_a_kill(start, tmp_path):
    """Seeded weights wander into corners of a grammar that a trained model avoids."""
    server, texts = serve_and_check(start, tmp_path, seeded_model("tiny-llama"), 60)
    assert answers(server, range(STREAMS_PER_KILL), kill=False) == texts[:STREAMS_PER_KILL]


@pytest.mark.parametrize("count", [4, pytest.param(200, marks=pytest.mark.slow)])
def test_a_real_model_gives_only_valid_answers(start, tmp_path, smollm, count):
    serve_and_check(start, tmp_path, smollm, count)
