"""A lone stream gives the same bytes however its worker dies."""

import codecs
import itertools
import json
import os
import random
import signal
import time
from pathlib import Path

import pytest
from support.models import seeded_model
from support.server import freeze, wait_for
from support.streams import Stream

SPARES = {"standby": {"standby": 1}, "parked": {"parked": 1}, "snapshot": {}, "cold": {}}
SAMPLING = {"greedy": {"temperature": 0}, "seeded": {"temperature": 1.0, "top_p": 0.95, "seed": 5}}
salts = map(str, itertools.count())


def open_stream(server, **request):
    """A salt of its own keeps it out of the prefix cache, which would cut its prompt into other chunks."""
    path = "/v1/chat/completions" if "messages" in request else "/v1/completions"
    return Stream(server, path, **({"ignore_eos": True, "cache_salt": next(salts)} | request))


class Inching:
    """Runs a stream's worker in short pulses, so that the test can see exactly where it kills it."""

    def __init__(self, server, spares, **request):
        self.server, self.spares = server, spares
        self.pid = server.wait(**spares)
        freeze(self.pid)
        self.tokens_before = server.worker()["tokens"]["generated"]
        self.stream = open_stream(server, **request)
        wait_for(lambda: server.worker()["requests"]["waiting"], "the request")

    def kill_when(self, there):
        """False if the stream ended first."""
        while self.stream.running():
            os.kill(self.pid, signal.SIGCONT)
            time.sleep(0.0002)
            freeze(self.pid)
            worker = self.server.worker()
            self.stream.wait_for_tokens(worker["tokens"]["generated"] - self.tokens_before)
            if worker["requests"]["running"] and there(self.stream, worker):
                os.kill(self.pid, signal.SIGKILL)
                return True
        os.kill(self.pid, signal.SIGCONT)
        return False


def killed_when(server, spares, there, **request):
    def attempt():
        inching = Inching(server, spares, **request)
        return inching.kill_when(there) and (inching.stream.finish(), server.recovery_from(inching.pid))

    return wait_for(attempt, "a kill at the right place")


@pytest.mark.parametrize("route", SPARES)
def test_kills_at_random_points_change_nothing(engine, device, route):
    spares = SPARES[route]
    server = engine(device, recovery=[route], **spares)
    points = random.Random(route)
    for sampling in SAMPLING.values():
        request = {"prompt": "The keeper of the light", "max_tokens": 400, "logprobs": 2} | sampling
        expected = open_stream(server, **request).finish()
        for point in (points.randrange(1, 64), points.randrange(64, 200)):
            stream, recovery = killed_when(server, spares, lambda s, _, p=point: len(s.token_ids) >= p, **request)
            assert recovery["route"] == route
            assert stream.choices() == expected.choices()
            assert stream.usage() == expected.usage()
            assert len({chunk["id"] for chunk in stream.chunks}) == 1
    # The successor went on from the pages in place: nothing was computed twice.
    assert not server.events("kv_distrusted")
    assert wait_for(lambda: [death for death in server.events("death") if death["requests"] == 1], "a record")


@pytest.mark.parametrize("shape", ["tiny-mistral", "tiny-gemma3", "tiny-qwen3-moe"])
def test_a_kill_past_the_window_changes_nothing_in_any_family(engine, device, shape):
    server = engine(device, model=seeded_model(shape), standby=1)
    request = {"prompt": list(range(150)), "max_tokens": 300, "logprobs": 2} | SAMPLING["seeded"]
    assert_unchanged(server, lambda stream, _: len(stream.token_ids) >= 20, **request)


@pytest.fixture
def server(engine, device):
    return engine(device, standby=1, max_step_tokens=256)


def assert_unchanged(server, there, **request):
    expected = open_stream(server, **request).finish()
    stream, _ = killed_when(server, {"standby": 1}, there, **request)
    assert stream.choices() == expected.choices()
    return stream


@pytest.mark.parametrize("sampling", SAMPLING)
def test_a_kill_in_prefill(server, sampling):
    prompt = random.Random(1).choices(range(10, 1000), k=4000)

    def in_prefill(stream, worker):
        return not stream.token_ids and worker["kv"]["published"] > published

    server.wait(standby=1)
    request = {"prompt": prompt, "max_tokens": 20, "logprobs": 2} | SAMPLING[sampling]
    expected = open_stream(server, **request).finish()

    def attempt():
        nonlocal published
        published = server.worker()["kv"]["published"]
        inching = Inching(server, {"standby": 1}, **request)
        return inching.kill_when(in_prefill) and inching.stream.finish()

    published = 0
    assert wait_for(attempt, "a kill in prefill").choices() == expected.choices()


def token_ids(server, *spellings):
    """By their spellings in a byte-level vocabulary."""
    vocabulary = json.loads((Path(server.worker()["model"]) / "tokenizer.json").read_text())["model"]["vocab"]
    return [vocabulary[spelling] for spelling in spellings]


def test_a_kill_inside_a_character(server):
    def inside(stream, _):
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for choice in stream.choices():
            for token in (choice.get("logprobs") or {}).get("content") or []:
                decoder.decode(bytes(token["bytes"]))
        return decoder.getstate()[0] != b""

    # The two bytes of "é", in random order.
    bias = dict.fromkeys(token_ids(server, "Ã", "©"), 100)
    request = {"messages": [{"role": "user", "content": "Hi"}], "logit_bias": bias, "logprobs": True}
    stream = assert_unchanged(server, inside, max_tokens=600, temperature=2, seed=1, frequency_penalty=0.1, **request)
    assert "é" in "".join(choice["delta"].get("content") or "" for choice in stream.choices())


def test_a_kill_inside_a_stop_string(server):
    (letter,) = token_ids(server, "a")
    request = {"prompt": "Hi", "logit_bias": {letter: 100}, "stop": "a" * 250, "max_tokens": 300, "temperature": 0}
    stream = assert_unchanged(server, lambda stream, _: 0 < len(stream.token_ids) < 250, **request)
    assert len(stream.token_ids) == 250
    assert "".join(choice["text"] for choice in stream.choices()) == ""
    assert stream.choices()[-1]["finish_reason"] == "stop"


def test_a_restart_hands_streams_over(engine, device):
    server = engine(device)
    request = {"prompt": "A", "max_tokens": 3000, "temperature": 1, "seed": 3}
    first = server.wait()
    expected = open_stream(server, **request).finish()
    stream = open_stream(server, **request)
    stream.wait_for_tokens(1)
    server.cli("restart", "chat")
    assert server.wait() != first
    assert stream.finish().choices() == expected.choices()
    assert not server.events("death")
