"""What a stream of SGLang has delivered, and how that is left out when the stream is produced again.

SGLang turns each result of its scheduler into any number of events. The records are:

    {"created": ...}                           first: the time that the events carry
    {"choice": 0, "hash": ..., "meta": ...}    before a choice's first step: its prompt, its id and its counts
    [0, [tokens], "text", {...}]               a step, which is what one result added to choice 0
    null                                       a further event after the last step
"""

import json
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Any

from stoker_plugin.protocol import Recorder, changed, is_part_of_answer

CREATED = re.compile(r'"created":\d+')
FIXED_META = ("id", "prompt_tokens", "cached_tokens", "cached_tokens_details")
STEP_META = ("finish_reason", "reasoning_tokens")
SCORES = ("output_token_logprobs", "output_top_logprobs")


@dataclass
class Choice:
    prompt_hash: int | None = None
    meta: dict[str, Any] = field(default_factory=dict)
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    finished: bool = False  # before this delivery
    catching_up: bool = False  # the scheduler has yet to give all of `text`


class Journal:
    def __init__(self, records: list[Any], merges_steps: bool) -> None:
        """A tool or reasoning parser must see the same steps again. Without one, a choice's steps can be merged."""
        self.choices: defaultdict[int, Choice] = defaultdict(Choice)
        self.choices_begun = 0
        self._merges_steps = merges_steps
        self._created: str | None = records[0]["created"] if records else None
        self._resumed = bool(records)
        self._steps: list[list[Any]] = []
        self._events_after_last_step = 0
        self._replaying = False
        self._recorder = Recorder()
        for record in records[1:]:
            if isinstance(record, dict):
                self.choices[record["choice"]] = Choice(record["hash"], record["meta"], catching_up=True)
            elif record:
                self._steps.append(record)
                self._events_after_last_step = 1
                self.choices[record[0]].tokens += record[1]
                self.choices[record[0]].finished = "finish_reason" in record[3]
            else:
                self._events_after_last_step += 1

    def begin_choice(self, prompt: Any) -> Choice:
        """A chat template may put the date in a prompt, and then the answer so far belongs to another."""
        choice, digest = self.choices[self.choices_begun], hash(tuple(prompt))
        self.choices_begun += 1
        if choice.prompt_hash not in (None, digest):
            raise changed("prompt")
        choice.prompt_hash = digest
        return choice

    def replay(self) -> Iterator[dict[str, Any]]:
        """The results so far. The client has all the events of these, except perhaps some of the last one's."""
        steps, self._steps = self._steps, []
        last = len(steps) - 1
        needed = {last, *{step[0]: at for at, step in enumerate(steps[:last])}.values()}
        pieces: defaultdict[int, list[str]] = defaultdict(list)
        counts: defaultdict[int, int] = defaultdict(int)
        for at, (index, tokens, text, more) in enumerate(steps):
            pieces[index].append(text)
            counts[index] += len(tokens)
            if self._merges_steps and at not in needed:
                continue
            choice, count = self.choices[index], counts[index]
            choice.text += "".join(pieces.pop(index))
            meta = choice.meta | more | {"completion_tokens": count, "output_token_logprobs_length": count}
            meta |= dict.fromkeys(SCORES, ())
            if at == last and "scores" in more:
                blanks = [None] * (count - len(tokens))
                meta |= {name: blanks + new for name, new in json.loads(more["scores"]).items()}
            meta |= {"input_token_logprobs": None, "input_top_logprobs": None}
            self._replaying = at < last
            ids = choice.tokens[:count] if at in needed else ()
            yield {"index": index, "text": choice.text, "output_ids": ids, "meta_info": meta}

    def note_result(self, result: dict[str, Any]) -> bool:
        """Makes a result follow on from the replay. Returns whether it is wanted."""
        index, meta = result.get("index", 0), result["meta_info"]
        choice = self.choices[index]
        if choice.finished:
            return False
        if not choice.meta:
            choice.meta = {name: meta.get(name) for name in FIXED_META}
            self._recorder.pending.append(
                json.dumps({"choice": index, "hash": choice.prompt_hash, "meta": choice.meta})
            )
        meta |= choice.meta
        more = {name: meta[name] for name in STEP_META if meta.get(name)}
        if choice.catching_up and more.get("finish_reason", {}).get("type") != "abort":
            # Before an unfinished character, the detokenizer holds back a whole word.
            choice.catching_up = not result["text"].startswith(choice.text)
            if choice.catching_up and ("finish_reason" in more or not choice.text.startswith(result["text"])):
                raise changed("text")
            result["text"] = max(result["text"], choice.text, key=len)
        new = slice(len(choice.tokens), meta.get("completion_tokens", 0))
        if scores := {name: meta[name][new] for name in SCORES if meta.get(name)}:
            more["scores"] = json.dumps(scores)  # as text, because SGLang's parser of requests refuses -Infinity
        tokens = result["output_ids"][new]
        step = [index, tokens, result["text"][len(choice.text) :], more]
        self._recorder.pending.append(json.dumps(step, separators=(",", ":")))
        choice.tokens += tokens
        choice.text = result["text"]
        result["output_ids"] = choice.tokens  # SGLang's own list may be ahead of the text
        return True

    async def note_events(self, events: AsyncIterator[str]) -> AsyncIterator[str]:
        async for event in events:
            if not is_part_of_answer(event):
                yield event
            elif self._replaying:
                continue
            elif self._events_after_last_step:
                self._events_after_last_step -= 1
            elif self._resumed:
                yield self._recorder.annotate(CREATED.sub(str(self._created), event, count=1))
            else:
                if self._created is None:
                    self._created = CREATED.findall(event)[0]
                    self._recorder.pending.insert(0, json.dumps({"created": self._created}))
                yield self._recorder.annotate(event)
