"""The real vLLM with the weights of SmolLM2, wherever `vllm` is on the PATH: on a GPU, or else as a CPU build."""

import json
import shutil

import pytest
from support.answers import JSON_ANSWER, MULTI_BYTE, STOP_STRING, chat
from support.stream_cases import CALL, CITY, E2E, STORY, TOOLS, StreamCases, serving_engine

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not shutil.which("vllm"), reason="no vLLM"),
]

WORDS_AND_A_CALL = "I will look." + CALL.replace("\n", "")  # vLLM takes no choice of several lines

# Each with what shows that it tests what its name says.
QUESTIONS = {
    "multi-byte": (MULTI_BYTE | {"logprobs": 2}, lambda choice: not choice.text.isascii()),
    "stop string": (STOP_STRING, lambda choice: choice.text == " five, six, "),
    "JSON": (JSON_ANSWER, lambda choice: json.loads(choice.text)["city"] == "Paris"),
    "penalties": (  # the token is " no", whose bias the penalties use up
        {"prompt": "no no no no no no", "max_tokens": 10, "echo": True}
        | {"logit_bias": {"787": 14}, "frequency_penalty": 1.5, "presence_penalty": 1},
        lambda choice: 8 < choice.text.count("no") < 14,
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
        chat("Is it cold?", tools=TOOLS, structured_outputs={"choice": [WORDS_AND_A_CALL]}, max_tokens=80),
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
    command += ["--max-model-len", "256", "--kv-cache-memory-bytes", str(1 << 29), "--gpu-memory-utilization", "0.03"]
    command += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--middleware", "engine_faults.Faults"]
    command += ["--reasoning-parser-plugin", E2E / "vllm_reasoning.py", "--reasoning-parser", "until-question"]
    command += ["--structured-outputs-config", '{"backend": "xgrammar", "disable_any_whitespace": true}']
    yield from serving_engine(tmp_path_factory.mktemp("vllm"), command, {"VLLM_NO_USAGE_STATS": "1"})


class TestVllm(StreamCases):
    engine_process = "EngineCor"

    @pytest.mark.parametrize("name", QUESTIONS)
    def test_a_stream_is_cut_at_every_event(self, server, pool, name):
        self.cut_at_every_event(server, pool, *QUESTIONS[name], kills_engine=list(QUESTIONS).index(name) % 2)

    @pytest.mark.parametrize(
        "question",
        [STORY | {"vllm_xargs": {"stoker_output": [10**9]}}, chat("Hi", use_beam_search=True, n=2, max_tokens=3)],
        ids=["unknown parameter", "beam search"],
    )
    def test_a_cut_stream_that_cannot_be_continued_ends_with_an_error(self, server, pool, question):
        self.cut_for_good(server, pool, question)
