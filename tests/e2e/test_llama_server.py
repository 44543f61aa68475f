"""The real llama-server, on the CPU, with the weights of SmolLM2. tools/get-llama-server installs it."""

import ctypes
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from support.answers import JSON_ANSWER, MULTI_BYTE, STOP_STRING, Answer, chat, client_of
from support.paths import ROOT, TEST_BIN
from support.server import Server, wait_for, write_config

pytestmark = pytest.mark.slow

LLAMA_SERVER = ROOT / ".deps/llama.cpp/bin/llama-server"
# Without the prompt cache and with one slot, every run of a request has the same arithmetic.
EXACT = {"cache_prompt": False}
ESSAY = chat("Write a long story about a fox.", max_tokens=48, ignore_eos=True)
PTRACE_SEIZE, PTRACE_INTERRUPT = 0x4206, 0x4207


@pytest.fixture(scope="module")
def command(smollm, tmp_path_factory):
    from support.gguf_file import write_gguf

    assert LLAMA_SERVER.exists(), "run tools/get-llama-server"
    model = write_gguf(smollm, tmp_path_factory.mktemp("gguf") / "smollm2.gguf")
    return [LLAMA_SERVER, "-m", model, "--ctx-size", "1024", "--threads", "1", "--cache-ram", "0"]


@pytest.fixture(scope="module")
def fuse(tmp_path_factory):
    """llama-server is killed when it has drawn as many tokens as this file has bytes."""
    return tmp_path_factory.mktemp("fuse") / "fuse"


@pytest.fixture(scope="module")
def keys(command, fuse):
    env = {"LD_PRELOAD": TEST_BIN / "last-draw.so", "STOKER_TEST_FUSE": fuse}
    return {"command": command, "device": "cpu", "env": env, "ignore_files": [fuse], "restart_backoff": "1ms"}


@pytest.fixture(scope="module")
def server(keys, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    server = Server(folder / "state", "run", "-c", write_config(folder / "stoker.toml", {"llama": keys}))
    server.wait()
    yield server
    print(server.log())
    server.close()


def answer_through_kill(server, fuse, request, draws):
    fuse.write_bytes(bytes(draws))
    answer = Answer().read(client_of(server), request)
    assert fuse.stat().st_size == 0
    return answer


def test_one_command_serves_it(start, command):
    server = start("serve", "--port", 0, "--", *command)
    client = client_of(server)
    assert [model.id for model in client.models.list()] == ["smollm2.gguf"]
    question = chat("What is the capital of France?", model="smollm2.gguf", temperature=0, max_tokens=8)
    assert "Paris" in client.chat.completions.create(**question).choices[0].message.content
    wait_for(server.snapshots, "the snapshot")
    assert server.kill_worker()["route"] == "snapshot"
    assert "Paris" in client.chat.completions.create(**question).choices[0].message.content


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        (MULTI_BYTE, lambda choice: not choice.text.isascii()),
        (STOP_STRING, lambda choice: (choice.text, choice.finish_reasons) == (" five, six, ", ["stop"])),
        (JSON_ANSWER, lambda choice: json.loads(choice.text)["city"] == "Paris"),
    ],
    ids=["multi-byte", "stop string", "JSON"],
)
def test_a_stream_is_killed_at_every_token(server, fuse, question, expected):
    fuse.write_bytes(bytes(1000))
    undisturbed = Answer().read(client_of(server), question | EXACT)
    draws = 1000 - fuse.stat().st_size  # a token that the grammar rejects is drawn too
    assert expected(undisturbed.choices[0]) and draws >= undisturbed.tokens()
    for position in range(1, draws + 1):
        answer_through_kill(server, fuse, question | EXACT, position).assert_same(undisturbed)


def test_seeds_penalties_biases_and_log_probabilities_go_on(server, fuse):
    question = ESSAY | EXACT | {"max_tokens": 20, "temperature": 1, "seed": 7, "frequency_penalty": 1, "logprobs": True}
    question["logit_bias"] = {"28": -100}  # a comma
    undisturbed = Answer().read(client_of(server), question)
    assert "," not in undisturbed.choices[0].text and len(undisturbed.choices[0].tokens) == 20
    answer_through_kill(server, fuse, question, 10).assert_same(undisturbed)


def test_choices_without_a_seed_go_on(server, fuse):
    """Left to itself, the successor would draw other tokens."""
    answer = answer_through_kill(server, fuse, ESSAY | {"max_tokens": 16, "temperature": 2, "n": 2}, 20)
    assert [(choice.roles, choice.finish_reasons) for choice in answer.choices.values()] == [(1, ["length"])] * 2
    assert len(answer.ids) == 1 and answer.tokens() == 16


def test_an_answer_that_comes_out_differently_ends_with_an_error(serving, keys, tmp_path):
    """A wrapper hides Stoker's library, as a statically linked llama-server would ignore it."""
    wrapper = ["sh", "-c", 'LD_PRELOAD= exec "$@" --port "$PORT"', "sh", *keys["command"]]
    server = serving({"llama": keys | {"command": wrapper, "preset": "llama-server", "recovery": ["cold"]}})
    with ThreadPoolExecutor() as pool:
        answer = Answer()
        reading = pool.submit(answer.read, client_of(server), ESSAY | {"temperature": 2, "max_tokens": 800})
        wait_for(lambda: answer.events > 16, "a part of the answer")
        server.kill_worker()
        with pytest.raises(openai.APIError) as raised:
            reading.result()
    assert "differs from what the client has" in server.cause_of(raised.value.message)


def test_a_request_that_was_not_answered_is_sent_again(server):
    deaths = server.worker()["deaths"]
    pid = server.wait()
    os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(server.text, max_tokens=4)
        wait_for(lambda: server.worker()["requests"]["running"] == 1, "the request")
        os.kill(pid, signal.SIGKILL)
        assert asking.result()
    assert server.worker()["deaths"] == deaths + 1


def test_a_stream_goes_on_after_its_engine_has_hung(serving, keys):
    """Only the thread that computes is stopped, so /health still answers."""
    server = serving({"llama": keys | {"stall_timeout": "2s", "recovery": ["cold"]}})
    pid = server.wait()
    libc = ctypes.CDLL(None)
    with ThreadPoolExecutor() as pool:
        answer = Answer()
        reading = pool.submit(answer.read, client_of(server), ESSAY | {"max_tokens": 100})
        wait_for(lambda: answer.events > 2, "a part of the answer")
        assert libc.ptrace(PTRACE_SEIZE, pid, 0, 0) == 0 and libc.ptrace(PTRACE_INTERRUPT, pid, 0, 0) == 0
        while os.WIFSTOPPED(os.waitpid(pid, 0)[1]):  # a tracer must take the news of the death
            pass
        assert reading.result().tokens() == 100
    assert "it hung" in server.log()
