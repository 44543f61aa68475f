"""The official client against the real server."""

import json
import math
import shutil
from typing import Literal

import httpx
import pydantic
import pytest
from support.models import seeded_model
from support.server import Server

openai = pytest.importorskip("openai")
# OpenAI has deprecated /v1/completions, which other clients still use.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Zürich"}}</tool_call>'
TOOL_TEMPLATE = """
{%- for tool in tools or [] %}Call {{ tool.function.name }} within <tool_call> tags.{% endfor %}
{%- for message in messages %}{{ message.content }}
{%- for call in message.tool_calls or [] %}{{ call.function.arguments.city }}{% endfor %}
{%- endfor %}{{ '<think>' if thinks }}"""


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    is_large: bool


class Client:
    """The official client, with the model's name filled in and greedy by default."""

    def __init__(self, server):
        self.api = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
        self.defaults = {"model": self.api.models.list().data[0].id, "temperature": 0, "max_tokens": 12}

    def chat(self, messages=QUESTION, **options):
        return self.api.chat.completions.create(messages=messages, **self.defaults | options)

    def chat_in_chunks(self, messages=QUESTION, **options):
        """The answer as the client's own stream helper puts it together."""
        with self.api.chat.completions.stream(messages=messages, **self.defaults | options) as stream:
            return stream.until_done().current_completion_snapshot

    def complete(self, prompt="One, two, three,", **options):
        return self.api.completions.create(prompt=prompt, **self.defaults | options)

    def responding(self, **options):
        """The arguments for a call of /v1/responses."""
        defaults = {key: value for key, value in self.defaults.items() if key in ("model", "temperature")}
        return defaults | {"input": QUESTION[0]["content"], "max_output_tokens": 12} | options

    def text(self, **options):
        return self.complete(**options).choices[0].text


def serve(model, folder):
    server = Server(folder / "state", "serve", model, "--port", 0, "--device", "cpu", "--recovery", "cold")
    try:
        yield Client(server)
    finally:
        server.close()


@pytest.fixture(scope="module")
def client(smollm, tmp_path_factory):
    yield from serve(smollm, tmp_path_factory.mktemp("smollm"))


@pytest.fixture(scope="module")
def calling_model(tmp_path_factory):
    """Seeded weights cannot write a call, so one token of this model spells a whole one."""
    folder = shutil.copytree(seeded_model("tiny-qwen3"), tmp_path_factory.mktemp("tools") / "model")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    token = next(token for token in tokenizer["added_tokens"] if token["content"] == "<|im_start|>")
    token |= {"content": CALL, "special": False}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    for client in serve(folder, folder.parent):
        client.defaults |= {"tools": [WEATHER], "logit_bias": {token["id"]: 100}}
        yield client


def test_a_chat_is_the_same_plain_streamed_and_in_parts(client):
    plain = client.chat(max_tokens=openai.omit, max_completion_tokens=40, stop=".")
    assert "Paris" in plain.choices[0].message.content
    assert plain.choices[0].finish_reason == "stop"

    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    streamed = client.chat_in_chunks(parts, max_tokens=40, stop=["."], stream_options={"include_usage": True})
    assert streamed.choices[0].message.role == "assistant"
    assert streamed.choices[0].message.content == plain.choices[0].message.content
    assert streamed.usage.total_tokens == plain.usage.prompt_tokens + plain.usage.completion_tokens


def test_a_chat_ends_by_itself_unless_eos_is_ignored(client):
    ended = client.chat(max_tokens=openai.omit)
    assert ended.choices[0].finish_reason == "stop"
    longer = ended.usage.completion_tokens + 2
    endless = client.chat(max_tokens=longer, extra_body={"ignore_eos": True})
    assert (endless.choices[0].finish_reason, endless.usage.completion_tokens) == ("length", longer)


def test_prompts_may_be_token_ids_and_lists(client):
    alone = client.complete(extra_body={"return_token_ids": True}).choices[0]
    assert alone.text.startswith(" four")
    listed = client.complete([[1, 2, 3], alone.prompt_token_ids], n=2)
    assert [choice.index for choice in listed.choices] == [0, 1, 2, 3]
    assert [choice.text == alone.text for choice in listed.choices] == [False, False, True, True]

    chunks = client.complete(stream=True, extra_body={"return_token_ids": True})
    assert [chunk.choices[0].token_ids for chunk in chunks] == [[token] for token in alone.token_ids]


def test_a_seed_repeats_and_choices_differ(client):
    def texts(**options):
        return [choice.text for choice in client.complete(n=2, temperature=1.5, **options).choices]

    first = texts(seed=1)
    assert texts(seed=1) == first
    assert len({*first, *texts(), *texts()}) == 6


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0.001}, {"min_p": 1}])
def test_the_narrowest_filters_leave_the_likeliest_token(client, narrow):
    assert client.text(temperature=1.5, max_tokens=4, extra_body=narrow) == client.text(max_tokens=4)


@pytest.mark.parametrize("penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 10}])
def test_penalties_change_a_repetitive_answer(client, penalty):
    prompt = "A cat is a cat. A dog is"
    assert client.text(prompt=prompt, extra_body=penalty) != client.text(prompt=prompt)


def test_logprobs_of_both_endpoints(client):
    chat = client.chat(max_tokens=4, logprobs=True, top_logprobs=3).choices[0]
    assert b"".join(bytes(entry.bytes) for entry in chat.logprobs.content).decode() == chat.message.content
    for entry in chat.logprobs.content:
        assert (entry.token, entry.logprob) == (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob)
        assert 0 < sum(math.exp(top.logprob) for top in entry.top_logprobs) <= 1
    streamed = client.chat_in_chunks(max_tokens=4, logprobs=True, top_logprobs=3).choices[0]
    assert streamed.logprobs.content == chat.logprobs.content

    completion = client.complete(max_tokens=4, logprobs=2).choices[0]
    scores = completion.logprobs
    assert "".join(scores.tokens) == completion.text
    assert scores.text_offset == [len("".join(scores.tokens[:i])) for i in range(4)]
    assert scores.token_logprobs == [max(top.values()) for top in scores.top_logprobs]


def test_cached_tokens_are_reported_within_one_salt(client):
    def cached(salt):
        answer = client.complete(list(range(100, 170)), max_tokens=1, extra_body={"cache_salt": salt})
        return answer.usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 64, 0]


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"response_format": {"type": "structural_tag"}}, "response_format.type"),
        ({"extra_body": {"guided_regex": "a+"}}, "guided_regex"),
        ({"tools": [WEATHER]}, "tools"),
        ({"temperature": 3, "stream": True}, "temperature"),
        ({"messages": [{"role": "user", "content": "a " * 9000}]}, "messages"),
    ],
)
def test_a_refusal_names_its_parameter(client, options, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat(**options)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


def test_a_tool_call_goes_out_and_comes_back(calling_model):
    choice = calling_model.chat(parallel_tool_calls=False).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Zürich"})

    def prompt_tokens(*messages):
        return calling_model.chat([*QUESTION, *messages], max_tokens=1).usage.prompt_tokens

    result = {"role": "tool", "tool_call_id": call.id, "content": ""}
    assert prompt_tokens(choice.message.model_dump(), result) > prompt_tokens(result)


def test_streamed_tool_calls_stay_apart(calling_model):
    calls = calling_model.chat_in_chunks(max_tokens=2).choices[0].message.tool_calls
    assert [json.loads(call.function.arguments) for call in calls] == [{"city": "Zürich"}] * 2
    assert calls[0].id != calls[1].id


def test_both_endpoints_parse_an_answer_into_a_class(client):
    options = client.defaults | {"max_tokens": 60}
    chat = client.api.chat.completions.parse(messages=QUESTION, response_format=Capital, **options)
    response = client.api.responses.parse(**client.responding(text_format=Capital, max_output_tokens=60))
    assert chat.choices[0].message.parsed == response.output_parsed
    assert response.output_parsed.city == "Paris"


def test_a_forced_call_has_the_arguments_of_its_schema(calling_model):
    forced = {"type": "function", "function": {"name": "Capital"}}
    tools = [WEATHER, openai.pydantic_function_tool(Capital)]
    choice = calling_model.chat(tools=tools, tool_choice=forced, max_tokens=200, temperature=1, seed=1).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "Capital")
    Capital.model_validate_json(call.function.arguments, strict=True)


def streamed_response(client, **options):
    """The last event's response, once each event has been checked against the client's own types."""
    with client.api.responses.with_streaming_response.create(stream=True, **client.responding(**options)) as reply:
        lines = [line.removeprefix("data: ") for line in reply.iter_lines() if line.startswith("data: ")]
    events = list(map(pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent).validate_json, lines))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
    return response


def test_a_response_is_the_chat_plain_and_streamed(client):
    chat = client.chat(max_tokens=40)
    plain = client.api.responses.create(**client.responding(max_output_tokens=40))
    assert (plain.status, plain.output_text) == ("completed", chat.choices[0].message.content)
    assert plain.usage.total_tokens == chat.usage.total_tokens
    with client.api.responses.stream(**client.responding(max_output_tokens=40)) as stream:
        assert stream.get_final_response().output_text == plain.output_text

    cut = streamed_response(client, max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert plain.output_text.startswith(cut.output_text)


def test_a_response_has_thoughts_and_calls_that_can_be_sent_back(calling_model):
    tool = {"type": "function", "name": "weather", "parameters": {}, "strict": False}
    bias = {"logit_bias": calling_model.defaults["logit_bias"]}
    (call, _) = streamed_response(calling_model, tools=[tool], max_output_tokens=2, extra_body=bias).output
    assert (call.name, call.arguments) == ("weather", '{"city": "Zürich"}')

    history = [*QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}]
    thinking = bias | {"chat_template_kwargs": {"thinks": True}}
    response = streamed_response(calling_model, input=history, tools=[tool], max_output_tokens=1, extra_body=thinking)
    assert [(item.type, item.content[0].text) for item in response.output] == [("reasoning", CALL)]
    assert response.usage.output_tokens_details.reasoning_tokens == 1


def test_tokenize_gives_the_tokens_of_the_prompt(client):
    def post(path, **body):
        return httpx.post(str(client.api.base_url.join(path)), json=body, trust_env=False).json()

    prompt = client.chat(max_tokens=1, extra_body={"return_token_ids": True}).prompt_token_ids
    assert post("/tokenize", messages=QUESTION)["tokens"] == prompt
    assert post("/tokenize", prompt=post("/detokenize", tokens=prompt)["prompt"])["tokens"] == prompt


@pytest.mark.slow
def test_echo_scores_a_cached_prompt_as_transformers_does(client, smollm):
    import torch
    from transformers import AutoModelForCausalLM

    prompt = client.complete("A stoker feeds the furnace. " * 12, max_tokens=1, extra_body={"return_token_ids": True})
    ids = prompt.choices[0].prompt_token_ids
    assert client.complete(ids, max_tokens=1).usage.prompt_tokens_details.cached_tokens > 0
    choice = client.complete(ids, echo=True, logprobs=1, max_tokens=0).choices[0]
    assert choice.text == "A stoker feeds the furnace. " * 12

    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)(torch.tensor([ids])).logits
    expected = logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()
    assert choice.logprobs.token_logprobs[0] is None
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=0.1)
