"""The real SGLang with the weights of SmolLM2, wherever `sglang` is on the PATH: on a GPU, or else as a CPU build."""

import json
import re
import shutil

import pytest
from support.answers import JSON_ANSWER, MULTI_BYTE, STOP_STRING, chat
from support.paths import HAS_GPU
from support.stream_cases import CALL, MOST_STREAMS, STORY, TOOLS, StreamCases, serving_engine

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not shutil.which("sglang"), reason="no SGLang"),
]

AT_ONCE = {"chat_template_kwargs": {"enable_thinking": False}}  # a grammar otherwise waits for the end of the reasoning
STRICT = {"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}  # or any JSON may be its arguments


def forced(text, **parameters):
    return chat("Is it cold?", regex=re.sub(r"([.{}])", r"\\\1", text), max_tokens=80, **parameters) | AT_ONCE


# Each with what shows that it tests what its name says.
QUESTIONS = {
    "multi-byte": (MULTI_BYTE | {"logprobs": 2}, lambda choice: not choice.text.isascii()),
    "stop string": (STOP_STRING, lambda choice: choice.text == " five, six, "),
    "JSON": (JSON_ANSWER | AT_ONCE, lambda choice: json.loads(choice.text)["city"] == "Paris"),
    "frequency penalty": (
        STORY | {"frequency_penalty": 2, "logit_bias": {"28": 14}},  # a comma
        lambda choice: 2 < choice.text.count(",") < 9,
    ),
    "other penalties": (
        {"prompt": "a, b, a, b, a, b, a", "max_tokens": 10, "presence_penalty": 2, "repetition_penalty": 2},
        lambda choice: 0 < choice.text.count(",") < 4,
    ),
    "min_tokens": (
        STORY | {"min_tokens": 4, "logit_bias": {"2": 100}},
        lambda choice: choice.finish_reasons == ["stop"],
    ),
    "token ids": (STORY | {"return_token_ids": True}, lambda choice: len(choice.token_ids) == 10),
    "n": (
        chat("Is it cold?", n=2, max_tokens=5, logprobs=True, top_logprobs=2) | AT_ONCE,
        lambda choice: choice.tokens,
    ),
    "two prompts": ({"prompt": ["one, two, three,", "a b c d"], "stop": "five", "max_tokens": 6}, bool),
    "reasoning": (forced("<think>Hm.</think>Yes."), lambda choice: (choice.reasoning, choice.text) == ("Hm.", "Yes.")),
    "count of reasoning": (
        chat("Hi", max_tokens=5, chat_template_kwargs={"enable_thinking": True}),
        lambda choice: choice.reasoning,
    ),
    "tool call": (
        forced(f"I will look.{CALL}", tools=TOOLS, logprobs=True, top_logprobs=2),
        lambda choice: choice.calls == {0: [1, "weather", '{"city": "Oslo"}']},
    ),
    "required tool call": (
        chat("Is it cold in Oslo?", tools=[STRICT], tool_choice=TOOLS[0], max_tokens=60) | AT_ONCE,
        lambda choice: json.loads(choice.calls[0][2])["city"],
    ),
}


@pytest.fixture(scope="module")
def server(smollm, tmp_path_factory):
    """In float32, so that a pass over a journal rounds too little to choose other tokens than the steps did."""
    folder = tmp_path_factory.mktemp("sglang")
    package = folder / "site/faults-1.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: faults\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[sglang.srt.plugins]\nfaults = engine_faults:add_to_sglang\n")
    command = ["sglang", "serve", smollm, "--served-model-name", "m", "--dtype", "float32", "--sleep-on-idle"]
    command += ["--device", "cuda" if HAS_GPU else "cpu", "--attention-backend", "torch_native"]
    command += ["--context-length", "256", "--max-total-tokens", "24576", "--max-running-requests", str(MOST_STREAMS)]
    command += ["--constrained-json-disable-any-whitespace"]
    command += ["--tool-call-parser", "qwen25", "--reasoning-parser", "qwen3"]
    yield from serving_engine(folder, command, {"TORCHDYNAMO_DISABLE": "1"})


class TestSglang(StreamCases):
    engine_process = "schedul"

    @pytest.mark.parametrize("name", QUESTIONS)
    def test_a_stream_is_cut_at_every_event(self, server, pool, name):
        """With no kill too, SGLang's penalties count other tokens when another request's prefill comes in between."""
        kills_engine = list(QUESTIONS).index(name) % 2
        self.cut_at_every_event(server, pool, *QUESTIONS[name], kills_engine, one_at_a_time="penalt" in name)

    def test_a_cut_stream_that_cannot_be_continued_ends_with_an_error(self, server, pool):
        self.cut_for_good(server, pool, STORY | {"echo": True, "logprobs": 1})
