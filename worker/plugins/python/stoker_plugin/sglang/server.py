"""The part in SGLang's HTTP server: it journals a stream, and takes its own parsers through a journal again."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from contextvars import ContextVar
from copy import copy
from functools import partial
from types import ModuleType
from typing import Any

from stoker_plugin.patching import Patches
from stoker_plugin.protocol import HEADER, MEMBER
from stoker_plugin.sglang.engine import give_output
from stoker_plugin.sglang.journal import Journal

# While the choices of a stream are sent to the scheduler.
current_journal: ContextVar[Journal | None] = ContextVar("current_journal", default=None)


def can_be_continued(options: Any, request: Any) -> bool:
    # A scheduler on another host may lack this plug-in, and would start over.
    on_this_host = options.nnodes == 1 and options.disaggregation_mode == "null" and not options.use_ray
    has_other_results = options.dllm_algorithm or options.incremental_streaming_output or options.skip_tokenizer_init
    has_unknown_state = request.custom_logit_processor or request.session_params or request.contains_mm_input()
    returns_more = request.return_hidden_states or request.return_routed_experts or request.logprob_start_len == 0
    return on_this_host and not (has_other_results or has_unknown_state or returns_more)


def patch_endpoint(module: ModuleType, owner: str, stream: str) -> None:
    serving = getattr(module, owner)
    original = getattr(serving, stream)

    async def stream_answer(self: Any, adapted: Any, request: Any, raw_request: Any) -> AsyncIterator[str]:
        events = original(self, adapted, request, raw_request)
        wish = raw_request and raw_request.headers.get(HEADER)
        if wish and can_be_continued(self.tokenizer_manager.server_args, adapted):
            records = (await raw_request.json())[MEMBER] if wish == "resume" else []
            parses = getattr(self, "reasoning_parser", None) or getattr(self, "tool_call_parser", None)
            raw_request.scope[MEMBER] = journal = Journal(records, merges_steps=not parses)
            events = journal.note_events(events)
        async for event in events:
            yield event

    setattr(serving, stream, stream_answer)


async def after_replay(journal: Journal, results: Any) -> AsyncIterator[Any]:
    async with aclosing(results):
        token = current_journal.set(journal)
        try:
            first = await anext(results)
        finally:
            current_journal.reset(token)
        for result in journal.replay():
            yield result
        if journal.note_result(first):
            yield first
        async for result in results:
            if journal.note_result(result):
                yield result


def add_output(request: Any) -> None:
    """SGLang sends a stream's choices in order. With `n`, it first sends each prompt alone, and not as a stream."""
    journal = current_journal.get()
    if journal is None or not request.stream:
        return
    choice = journal.begin_choice(request.input_ids)
    if choice.tokens or choice.finished:
        request.sampling_params = params = copy(request.sampling_params)  # the choices may share theirs
        if choice.finished:
            params.max_new_tokens = 1  # SGLang waits for a result of each choice, and the journal drops this one
        else:
            give_output(params, list(choice.tokens))


def patch_tokenizer_manager(module: ModuleType) -> None:
    manager = module.TokenizerManager
    original_generate = manager.generate_request
    original_one, original_batch = manager._send_one_request, manager._send_batch_request

    def generate_request(self: Any, obj: Any, request: Any = None) -> Any:
        results = original_generate(self, obj, request)
        journal = getattr(request, "scope", {}).get(MEMBER)
        return results if journal is None else after_replay(journal, results)

    def send_one_request(self: Any, tokenized_obj: Any) -> None:
        add_output(tokenized_obj)
        original_one(self, tokenized_obj)

    def send_batch_request(self: Any, tokenized_objs: list[Any]) -> None:
        for each in tokenized_objs:
            add_output(each)
        original_batch(self, tokenized_objs)

    manager.generate_request = generate_request
    manager._send_one_request, manager._send_batch_request = send_one_request, send_batch_request


PATCHES: Patches = {
    "sglang.srt.managers.tokenizer_manager": patch_tokenizer_manager,
    "sglang.srt.entrypoints.openai.serving_chat": partial(
        patch_endpoint, owner="OpenAIServingChat", stream="_generate_chat_stream"
    ),
    "sglang.srt.entrypoints.openai.serving_completions": partial(
        patch_endpoint, owner="OpenAIServingCompletion", stream="_generate_completion_stream"
    ),
}
