"""The part in SGLang's scheduler: a request may arrive with output, and is then treated like one that was retracted."""

import os
import secrets
from types import ModuleType
from typing import Any

from stoker_plugin.patching import Patches

# The output travels in `custom_params`, which clients can set too, so its key is a secret that the schedulers inherit.
OUTPUT = os.environ.setdefault("STOKER_SGLANG_OUTPUT_KEY", secrets.token_hex(16))


def give_output(params: Any, tokens: list[int]) -> None:
    params.custom_params = (params.custom_params or {}) | {OUTPUT: tokens}


def take_output(scheduler: Any, request: Any, tokens: list[int]) -> None:
    """The log-probabilities of these tokens are blanks, since no client sees them."""
    if request.grammar is not None:
        try:
            for token in tokens:
                request.grammar.accept_token(token)
        except ValueError:
            request.set_finish_with_abort("the grammar rejects the output that was to be continued")
            return
    request.output_ids.extend(tokens)
    scheduler.batch_result_processor._maybe_update_reasoning_tokens(request, tokens)
    request.logprob_start_len = -1
    if request.return_logprob:
        scores = request.logprob
        scores.output_token_logprobs_val += [0.0] * len(tokens)
        scores.output_token_logprobs_idx += tokens
        if scores.top_logprobs_num > 0:
            scores.output_top_logprobs_val += [[]] * len(tokens)
            scores.output_top_logprobs_idx += [[]] * len(tokens)


def patch_scheduler(module: ModuleType) -> None:
    original = module.Scheduler._add_request_to_queue

    def add_request_to_queue(self: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        """By now the request has been checked, and its grammar compiled."""
        tokens = (request.sampling_params.custom_params or {}).get(OUTPUT)
        if tokens and not request.output_ids and not request.to_finish:
            take_output(self, request, tokens)
        original(self, request, *args, **kwargs)

    module.Scheduler._add_request_to_queue = add_request_to_queue


def penalise(penalizer: Any, row: int, tokens: Any) -> None:
    if hasattr(penalizer, "frequency_penalties"):
        penalties = penalizer.frequency_penalties[row].expand(len(tokens))
        penalizer.cumulated_frequency_penalties[row].index_add_(0, tokens, penalties)
    elif hasattr(penalizer, "presence_penalties"):
        penalizer.cumulated_presence_penalties[row, tokens] = penalizer.presence_penalties[row]
    elif hasattr(penalizer, "repetition_penalties"):
        penalizer.cumulated_repetition_penalties[row, tokens] = penalizer.repetition_penalties[row]
    elif hasattr(penalizer, "len_output_tokens"):
        penalizer.len_output_tokens[row] = len(tokens)


def patch_penalties(module: ModuleType) -> None:
    """SGLang makes the penalties anew for each prefill, as if its requests had no output."""
    original = module.BatchedPenalizerOrchestrator.__init__

    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        for row, request in enumerate(self.reqs() if self.is_required else ()):
            if not request.output_ids or OUTPUT not in (request.sampling_params.custom_params or ()):
                continue
            tokens = list(request.output_ids)
            if self.batch.enable_overlap:  # the penalties then run one token behind, from the prompt's last
                tokens = [request.origin_input_ids[-1], *tokens[:-1]]
            for penalizer in self.penalizers.values():
                penalise(penalizer, row, module.torch.tensor(tokens, device=self.device))

    module.BatchedPenalizerOrchestrator.__init__ = initialise


PATCHES: Patches = {
    "sglang.srt.managers.scheduler": patch_scheduler,
    "sglang.srt.sampling.penaltylib.orchestrator": patch_penalties,
}
