"""The real vLLM with the weights of SmolLM2, wherever `vllm` is on the PATH: on a GPU, or else as a CPU build."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest
from support.answers import JSON_ANSWER, MULTI_BYTE, STOP_STRING, Answer, chat, client_of, json_answer
from support.paths import HAS_GPU
from support.server import Server, wait_for, write_config

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not shutil.which("vllm"), reason="no vLLM"),
]

HERE = Path(__file__).parent
CITY = json_answer(city={"enum": ["Paris", "Oslo"]})
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY["json_schema"]["schema"]}}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
STORY = {"prompt": "Once upon a time", "max_tokens": 10}

# Each with what shows that it tests what its name says.
QUESTIONS = {
    "multi-byte": (MULTI_BYTE | {"logprobs": 2}, lambda choice: not choice.text.isascii()),
    "stop string": (STOP_STRING, lambda choice: choice.text == " five, six, "),
    "JSON": (JSON_ANSWER, lambda choice: json.loads(choice.text)["city"] == "Paris"),
    "penalties": (
        {
            "prompt": "no no no no no no",
            "max_tokens": 10,
            "frequency_penalty": 1.5,
            "presence_penalty": 1,
            "echo": True,
        },
        lambda choice: 6 < choice.text.count("no") < 16,
    ),
    "seed": (STORY | {"temperature": 1, "seed": 5, "return_token_ids": True}, lambda choice: choice.token_ids),
    "n": (
        chat("Is it cold?", n=2, temperature=1, seed=3, max_tokens=6, stop=",", logprobs=True, top_logprobs=2),
        lambda choice: choice.tokens,
    ),
    "two prompts": ({"prompt": ["one, two, three,", "a b c d"], "stop": "five", "max_tokens": 5}, bool),
    "reasoning": (
        chat("Hi", response_format=CITY, max_tokens=40),
        lambda choice: choice.reasoning and json.loads(choice.text),
    ),
    "hidden reasoning": (chat("Hi", include_reasoning=False, max_tokens=16), lambda choice: not choice.reasoning),
    "tool call": (
        chat("Is it cold?", tools=TOOLS, structured_outputs={"choice": [f"I will look.{CALL}"]}, max_tokens=80),
        lambda choice: choice.calls == {0: [1, "weather", '{"city": "Oslo"}']},
    ),
    "required tool call": (
        chat("Is it cold in Oslo?", tools=TOOLS, tool_choice=TOOLS[0], max_tokens=40),
        lambda choice: json.loads(choice.calls[0][2])["city"],
    ),
}


@pytest.fixture(scope="module")
def server(smollm, tmp_path_factory):
    """In float32, so that a pass over a journal rounds too little to choose other tokens than the steps did."""
    command = ["vllm", "serve", smollm, "--served-model-name", "m", "--dtype", "float32", "--enforce-eager"]
    command += ["--max-model-len", "256", "--kv-cache-memory-bytes", str(1 << 29), "--gpu-memory-utilization", "0.1"]
    command += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--middleware", "vllm_faults.Faults"]
    command += ["--reasoning-parser-plugin", HERE / "vllm_faults.py", "--reasoning-parser", "until-question"]
    command += ["--structured-outputs-config", '{"backend": "xgrammar", "disable_any_whitespace": true}']
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    keys = {"command": command, "device": "cuda:0" if HAS_GPU else "cpu", "stall_timeout": "5s" if HAS_GPU else "20s"}
    keys |= {"env": {"PYTHONPATH": path, "VLLM_NO_USAGE_STATS": "1"}, "restart_backoff": "1ms", "hold_timeout": "10m"}
    folder = tmp_path_factory.mktemp("vllm")
    server = Server(folder / "state", "run", "-c", write_config(folder / "stoker.toml", {"vllm": keys}))
    wait_for(lambda: server.worker()["state"] in ("ready", "failed"), "vLLM", patience=600)
    yield server
    print(server.log(), server.cli("logs", "vllm").stdout[-20000:])
    server.close()


@pytest.fixture
def pool():
    with ThreadPoolExecutor(64) as pool:
        yield pool


def engine_core(server):
    return next(each for each in psutil.Process(server.wait()).children(recursive=True) if "EngineCor" in each.name())


def begin(server, pool, question, header, events):
    answer = Answer()
    return answer, pool.submit(answer.read, client_of(server), question, headers={header: str(events)})


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_stream_is_cut_at_every_event(server, pool, name):
    """There is a stream for each place, and one kill cuts them all. It hits the two processes in turn."""
    question, expected = QUESTIONS[name]
    undisturbed = Answer().read(client_of(server), question)
    assert expected(undisturbed.choices[0]), undisturbed
    streams = [begin(server, pool, question, "X-Hold", events) for events in range(undisturbed.events + 1)]

    def all_held():  # vLLM joins events when its server falls behind, and such a stream ends early
        held = [answer.events == place or reading.done() for place, (answer, reading) in enumerate(streams)]
        return all(held) and server.worker()["requests"]["running"] == sum(not each.done() for _, each in streams)

    wait_for(all_held, "the streams to reach their places")
    assert sum(not reading.done() for _, reading in streams) > len(streams) / 2
    os.kill(engine_core(server).pid if list(QUESTIONS).index(name) % 2 else server.wait(), signal.SIGKILL)
    for _, reading in streams:
        reading.result().assert_same(undisturbed)


def test_one_stream_outlives_many_kills_and_a_restart(server, pool):
    undisturbed = Answer().read(client_of(server), STORY)
    answer, reading = begin(server, pool, STORY, "X-Hold-Always", 2)
    for events in range(2, undisturbed.events + 1, 2):
        wait_for(lambda events=events: answer.events == events or reading.done(), "two more events")
        if events == 4:
            server.cli("restart", "vllm", timeout=600)
        elif not reading.done():
            server.kill_worker()
    reading.result().assert_same(undisturbed)


def test_a_stream_goes_on_after_the_engine_has_hung(server, pool):
    question = STORY | {"max_tokens": 200, "ignore_eos": True}
    engine = engine_core(server)
    answer, reading = begin(server, pool, question, "X-Hold", -1)
    wait_for(lambda: answer.events > 2, "a part of the answer")
    engine.suspend()
    assert reading.result().tokens() == 200
    assert "it hung" in server.log()


def test_a_stream_that_kills_every_successor_is_refused(server, pool):
    deaths = server.worker()["deaths"]
    for _ in range(2):
        with pytest.raises(openai.APIError) as raised:
            begin(server, pool, STORY | {"prompt": "poison"}, "X-Die", 3)[1].result()
        assert raised.value.code == "request_kills_worker"
    assert Answer().read(client_of(server), STORY).tokens() == 10
    assert server.worker()["deaths"] == deaths + 4


def test_an_unknown_parameter_ends_a_cut_stream_with_an_error(server, pool):
    answer, reading = begin(server, pool, STORY | {"vllm_xargs": {"stoker_output": [10**9]}}, "X-Hold", 2)
    wait_for(lambda: answer.events == 2, "two events")
    server.kill_worker()
    with pytest.raises(openai.APIError, match="could not finish"):
        reading.result()


def test_a_client_neither_sees_nor_gives_a_journal(server):
    body = STORY | {"stream": True, "temperature": 0, "stoker_journal": [{"opening": ""}, [0, 0, [10**9]]]}
    response = server.http.post("/v1/completions", json=body, headers={"Stoker-Journal": "resume"})
    assert all(line.startswith("data: ") for line in response.text.splitlines() if line)
    assert "stoker" not in response.text and '"finish_reason":"length"' in response.text
