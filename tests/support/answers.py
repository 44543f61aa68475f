"""What the `openai` client makes of a stream, in a form that can be compared."""

import collections
import dataclasses

import openai
import pytest

from support.server import PATIENCE_S


@dataclasses.dataclass
class Choice:
    roles: int = 0
    text: str = ""
    reasoning: str = ""
    calls: dict = dataclasses.field(default_factory=dict)  # index: [how many ids, name, arguments]
    tokens: list = dataclasses.field(default_factory=list)  # those that have a log-probability
    offsets: list = dataclasses.field(default_factory=list)
    token_ids: list = dataclasses.field(default_factory=list)
    finish_reasons: list = dataclasses.field(default_factory=list)
    logprobs: list = dataclasses.field(default_factory=list, compare=False)

    def take(self, part):
        delta = part.get("delta") or {"content": part.get("text")}
        self.roles += bool(delta.get("role"))
        self.text += delta.get("content") or ""
        self.reasoning += delta.get("reasoning") or delta.get("reasoning_content") or ""
        self.token_ids += part.get("token_ids") or []
        self.finish_reasons += [part["finish_reason"]] if part.get("finish_reason") else []
        for piece in delta.get("tool_calls") or []:
            call = self.calls.setdefault(piece["index"], [0, "", ""])
            call[0] += bool(piece.get("id"))
            call[1] += piece["function"].get("name") or ""
            call[2] += piece["function"].get("arguments") or ""
        scores = part.get("logprobs") or {}
        self.tokens += scores.get("tokens") or [each["token"] for each in scores.get("content") or []]
        self.logprobs += scores.get("token_logprobs") or [each["logprob"] for each in scores.get("content") or []]
        self.offsets += scores.get("text_offset") or []


@dataclasses.dataclass
class Answer:
    choices: dict = dataclasses.field(default_factory=lambda: collections.defaultdict(Choice))
    usages: list = dataclasses.field(default_factory=list)
    members: set = dataclasses.field(default_factory=set)  # that any event had
    ids: set = dataclasses.field(default_factory=set, compare=False)
    events: int = dataclasses.field(default=0, compare=False)

    def read(self, client, request, **options):
        path = "/chat/completions" if "messages" in request else "/completions"
        body = {"model": "m", "temperature": 0, "stream": True, "stream_options": {"include_usage": True}} | request
        kind = openai.Stream[object]
        for event in client.post(path, body=body, options=options, cast_to=object, stream=True, stream_cls=kind):
            self.take(event)
        return self

    def take(self, event):
        self.ids.add(event["id"])
        self.members |= event.keys()
        if usage := event.get("usage"):
            self.usages.append((usage["prompt_tokens"], usage["completion_tokens"], usage.get("reasoning_tokens")))
        for part in event["choices"]:
            self.members |= part.keys()
            self.choices[part["index"]].take(part)
        self.events += 1

    def tokens(self):
        return self.usages[-1][1]

    def assert_same(self, undisturbed):
        assert self == undisturbed
        assert len(self.ids) == len(undisturbed.ids)  # SGLang gives each choice its own
        for index, choice in self.choices.items():
            assert choice.logprobs == pytest.approx(undisturbed.choices[index].logprobs, abs=0.05)


def client_of(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0, timeout=PATIENCE_S)


def chat(text, **parameters):
    return {"messages": [{"role": "user", "content": text}]} | parameters


def json_answer(**properties):
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


# SmolLM2 needs three tokens for each of these animals, and several for the stop string.
MULTI_BYTE = {"prompt": "🦊🐼🦊🐼🦊🐼🦊🐼🦊🐼", "max_tokens": 9}
STOP_STRING = {"prompt": "one, two, three, four,", "stop": ["seven, eight, nine", "five, sex"], "max_tokens": 20}
JSON_ANSWER = chat(
    "What is the capital of France?",
    response_format=json_answer(city={"type": "string", "maxLength": 8}),
    max_tokens=40,
)
