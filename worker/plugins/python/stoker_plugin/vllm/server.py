"""The part in vLLM's HTTP server: it journals a stream, and takes its own parsers through a journal again."""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing
from contextvars import ContextVar
from copy import copy
from functools import partial
from types import ModuleType
from typing import Any

from stoker_plugin.patching import Patches
from stoker_plugin.protocol import HEADER, MEMBER
from stoker_plugin.vllm.engine import with_output
from stoker_plugin.vllm.journal import Journal, Step

current_journal: ContextVar[Journal | None] = ContextVar("current_journal", default=None)
# While a prompt of a continued stream is added: its journal, its number, and a list for the results so far.
current_replay: ContextVar[tuple[Journal, int, list[Any]] | None] = ContextVar("current_replay", default=None)


def can_be_continued(config: Any, request: Any) -> bool:
    parallel = config.parallel_config
    # An engine on another host may lack this plug-in, and would start over.
    on_this_host = (
        parallel.distributed_executor_backend in ("uni", "mp")
        and parallel.nnodes == 1
        and parallel.data_parallel_size_local == parallel.data_parallel_size
    )
    has_unknown_state = request.vllm_xargs or request.kv_transfer_params or config.model_config.is_diffusion
    has_unknown_state = has_unknown_state or request.use_beam_search
    scores_prompt = request.echo and request.logprobs is not None and request.logprobs is not False
    return bool(request.stream and on_this_host and not has_unknown_state and not scores_prompt)


def patch_endpoint(module: ModuleType, owner: str, create: str, stream: str, numbered: bool) -> None:
    """`numbered`: the results come with the number of their prompt, and after one more argument."""
    serving = getattr(module, owner)
    original_create, original_stream = getattr(serving, create), getattr(serving, stream)

    async def create_answer(self: Any, request: Any, raw_request: Any = None) -> Any:
        wish = raw_request and raw_request.headers.get(HEADER)
        if not wish or not can_be_continued(self.engine_client.vllm_config, request):
            return await original_create(self, request, raw_request)
        records = request.model_extra.pop(MEMBER) if wish == "resume" else []
        token = current_journal.set(Journal(records, merges_steps=getattr(self, "parser_cls", None) is None))
        try:
            return await original_create(self, request, raw_request)
        finally:
            current_journal.reset(token)

    def stream_answer(self: Any, *args: Any, **kwargs: Any) -> Any:
        journal = current_journal.get()
        if journal is None:
            return original_stream(self, *args, **kwargs)
        at = 2 if numbered else 1
        results = journal.note_results(args[at], numbered)
        return journal.note_events(original_stream(self, *args[:at], results, *args[at + 1 :], **kwargs))

    setattr(serving, create, create_answer)
    setattr(serving, stream, stream_answer)


async def after_replay(journal: Journal, prompt: int, results: Any) -> AsyncIterator[Any]:
    replayed: list[Any] = []
    async with aclosing(results):
        token = current_replay.set((journal, prompt, replayed))
        try:
            first = await anext(results, None)
        finally:
            current_replay.reset(token)
        for result in replayed:
            yield result
        if first is not None:
            yield first
        async for result in results:
            yield result


def replay_step(state: Any, step: Step) -> Any:
    """Takes a choice's detokenizer through one step. The log-probabilities are blanks, since no client sees them."""
    state.detokenizer.update(step.tokens, False)
    if state.logprobs_processor.num_logprobs is not None:
        numpy = sys.modules["numpy"]
        ids = numpy.array(step.tokens).reshape(-1, 1)
        state.logprobs_processor._update_sample_logprobs(
            (ids, numpy.zeros(ids.shape), numpy.ones_like(ids[:, 0]), None)
        )
    reason = step.finish_reason and sys.modules["vllm.v1.engine"].FinishReason[step.finish_reason.upper()]
    interval, state.stream_interval = state.stream_interval, 1
    result = state.make_request_output(step.tokens, None, reason, None)
    state.stream_interval, state.sent_tokens_offset = interval, state.detokenizer.num_output_tokens()
    result.replayed = True
    return result


def patch_engine_client(module: ModuleType) -> None:
    original_generate, original_add = module.AsyncLLM.generate, module.AsyncLLM._add_request

    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        results, journal = original_generate(self, *args, **kwargs), current_journal.get()
        if journal is None or not journal.head:
            return results
        journal.prompts_begun += 1
        return after_replay(journal, journal.prompts_begun - 1, results)

    async def add_request(self: Any, request: Any, text: Any, parent: Any, index: int, queue: Any) -> None:
        journal, prompt, replayed = current_replay.get() or (None, 0, [])
        steps = journal.steps[prompt, index] if journal else []
        if not steps:
            await original_add(self, request, text, parent, index, queue)
            return
        self.output_processor.add_request(request, text, parent, index, queue)
        state = self.output_processor.request_states[request.request_id]
        replayed.extend(replay_step(state, step) for step in steps)
        if steps[-1].finish_reason:
            self.output_processor._finish_request(state)
            if parent is None or (index == parent.n - 1 and not parent.child_requests):
                queue.put(module.STREAM_FINISHED)
            return
        request.sampling_params = params = copy(request.sampling_params)  # the choices may share theirs
        params.extra_args = with_output(params, [token for step in steps for token in step.tokens])
        await self.engine_core.add_request_async(request)

    module.AsyncLLM.generate, module.AsyncLLM._add_request = generate, add_request
    # When its engine has died, vLLM fails every request, and only then exits. The successor can answer them instead.
    module.OutputProcessor.propagate_error = lambda _self, _error: os._exit(1)


PATCHES: Patches = {
    "vllm.v1.engine.async_llm": patch_engine_client,
    "vllm.entrypoints.openai.chat_completion.serving": partial(
        patch_endpoint,
        owner="OpenAIServingChat",
        create="create_chat_completion",
        stream="chat_completion_stream_generator",
        numbered=False,
    ),
    "vllm.entrypoints.openai.completion.serving": partial(
        patch_endpoint,
        owner="OpenAIServingCompletion",
        create="create_completion",
        stream="completion_stream_generator",
        numbered=True,
    ),
}
