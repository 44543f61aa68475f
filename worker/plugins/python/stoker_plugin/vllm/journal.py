"""What a stream of vLLM has delivered, and how that is left out when the stream is produced again.

The records are:

    {"opening": ..., "cached": ...}                   first: how each event begins, and the prefix cache's counts
    {"prompt": 0, "hash": ...}                        before a prompt's first tokens
    [0, 1, [tokens]] or [0, 1, [tokens], "stop"]      one result of prompt 0's choice 1, and its finish reason
    null                                              an event that has no tokens: a role, an echo, the usage
"""

import json
from collections import defaultdict
from collections.abc import AsyncIterator
from copy import copy
from typing import Any, NamedTuple

from stoker_plugin.protocol import Recorder, changed, is_part_of_answer

END_OF_OPENING = ',"model":'


class Step(NamedTuple):
    tokens: list[int]
    finish_reason: str | None = None


class Journal:
    def __init__(self, records: list[Any], merges_steps: bool) -> None:
        """A tool or reasoning parser must see the same steps again. Without one, a choice's steps can be merged."""
        self.head: dict[str, Any] = records[0] if records else {}
        self.prompt_hashes: dict[int, int] = {}
        self.steps: defaultdict[tuple[int, int], list[Step]] = defaultdict(list)
        self.prompts_begun = 0
        self._bare_events = records.count(None)
        self._recorder = Recorder()
        self._replaying = False
        self._counts = (None, None)
        for record in records[1:]:
            if isinstance(record, dict):
                self.prompt_hashes[record["prompt"]] = record["hash"]
            elif record:
                steps, step = self.steps[record[0], record[1]], Step(*record[2:])
                if merges_steps and steps:
                    steps[0].tokens.extend(step.tokens)
                    steps[0] = Step(steps[0].tokens, step.finish_reason)
                else:
                    steps.append(step)

    async def note_results(self, results: AsyncIterator[Any], numbered: bool) -> AsyncIterator[Any]:
        """Gives the engine's results one choice at a time, so that none of them makes more than one event."""
        begun: set[int] = set()
        async for item in results:
            prompt, result = item if numbered else (0, item)
            parts = [result] if len(result.outputs) == 1 else [with_outputs(result, each) for each in result.outputs]
            if prompt not in begun:
                if not begun:
                    first = self._first_result(result)
                    yield (prompt, first) if numbered else first
                begun.add(prompt)
                self._note_prompt(prompt, result)
            for part in parts:
                output = part.outputs[0]
                self._replaying = hasattr(part, "replayed")
                if not self._replaying:
                    finish = f',"{output.finish_reason}"' if output.finish_reason else ""
                    self._recorder.pending.append(f"[{prompt},{output.index},{list(output.token_ids)}{finish}]")
                yield (prompt, part) if numbered else part
        self._replaying = False

    def _first_result(self, result: Any) -> Any:
        """One with no tokens, which draws the events that come before any."""
        first = with_outputs(result)
        if self.head:
            first.num_cached_tokens, first.num_cache_creation_tokens = self.head["cached"]
        self._counts = (first.num_cached_tokens, first.num_cache_creation_tokens)
        return first

    def _note_prompt(self, prompt: int, result: Any) -> None:
        """A chat template may put the date in a prompt, and then the answer so far belongs to another."""
        digest = hash(tuple(result.prompt_token_ids))
        if prompt not in self.prompt_hashes:
            self._recorder.pending.append(json.dumps({"prompt": prompt, "hash": digest}))
        elif self.prompt_hashes[prompt] != digest:
            raise changed("prompt")

    async def note_events(self, events: AsyncIterator[str]) -> AsyncIterator[str]:
        opening = self.head.get("opening")
        resumed = opening is not None
        async for event in events:
            if not is_part_of_answer(event):
                yield event
                continue
            if self._replaying:
                continue
            if self._bare_events and not self._recorder.pending:
                self._bare_events -= 1
                continue
            if opening is None:
                opening = event[: event.index(END_OF_OPENING)]
                head = json.dumps({"opening": opening, "cached": self._counts})
                self._recorder.pending = [head, *(self._recorder.pending or ["null"])]
            elif resumed:
                event = opening + event[event.index(END_OF_OPENING) :]
            yield self._recorder.annotate(event)


def with_outputs(result: Any, *outputs: Any) -> Any:
    part = copy(result)
    part.outputs = list(outputs)
    return part
