"""The part in vLLM's engine: a request may arrive with output, and is then treated like one that was preempted."""

from array import array
from types import ModuleType
from typing import Any

from stoker_plugin.patching import Patches

OUTPUT = "stoker_output"


def with_output(params: Any, tokens: list[int]) -> dict[str, Any]:
    """The `extra_args` that carry these tokens. They travel as bytes, which no client's JSON can become."""
    return (params.extra_args or {}) | {OUTPUT: array("i", tokens).tobytes()}


def output_in(params: Any) -> list[int]:
    packed = params and params.extra_args and params.extra_args.get(OUTPUT)
    return array("i", packed).tolist() if isinstance(packed, bytes) else []


def patch_request(module: ModuleType) -> None:
    original = module.Request.__init__

    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if tokens := output_in(self.sampling_params):
            self.append_output_token_ids(tokens)
            self.num_preemptions = 1  # the scheduler otherwise asserts that the prefix cache holds only prompt

    module.Request.__init__ = initialise


def constrained_part(manager: Any, request: Any, tokens: list[int]) -> list[int]:
    """A grammar applies only after the model's reasoning."""
    if manager.should_fill_bitmask(request):
        return tokens
    reasoner = manager._get_reasoner(request)
    seen = list(request.all_token_ids[: request.num_prompt_tokens])
    for count, token in enumerate(tokens, 1):
        seen.append(token)
        if reasoner.is_reasoning_end_streaming(seen, [token]):
            request.structured_output_request.reasoning_ended = True
            return tokens[count:]
    return []


def patch_grammars(module: ModuleType) -> None:
    original = module.StructuredOutputManager._create_grammar

    def create_grammar(self: Any, request: Any) -> Any:
        grammar = original(self, request)
        tokens = output_in(request.sampling_params)
        tokens = tokens and constrained_part(self, request, tokens)
        if tokens and not grammar.accept_tokens(request.request_id, tokens):
            raise ValueError("the grammar rejects the output that was to be continued")
        return grammar

    module.StructuredOutputManager._create_grammar = create_grammar


def patch_batch(module: ModuleType) -> None:
    """For the first model runner. The second takes a request's output by itself, and seeds by position."""
    original = module.InputBatch.add_request

    def add_request(self: Any, request: Any) -> Any:
        if not request.output_token_ids and (tokens := output_in(request.sampling_params)):
            request.output_token_ids.extend(tokens)
            if request.generator is not None:
                noise = module.torch.empty(self.vocab_size, dtype=module.torch.float32, device=self.device)
                for _ in tokens:
                    noise.exponential_(generator=request.generator)
        return original(self, request)

    module.InputBatch.add_request = add_request


PATCHES: Patches = {
    "vllm.v1.request": patch_request,
    "vllm.v1.structured_output": patch_grammars,
    "vllm.v1.worker.gpu_input_batch": patch_batch,
}
