"""Times PyTorch on the cases that `stoker bench kernels` has measured, by the same method.

The arguments are that report, as JSON, and the seconds after which no kernel's case is begun.
The output is a JSON list that maps, for each case, peers' names to timings.
"""

import contextlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

try:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention
except ImportError as error:
    sys.exit(f"stoker: cannot import PyTorch ({error}); name an interpreter that has it with --python")

Timing = dict[str, float]
Shape = dict[str, int]

STEPS_IN_RUN = 8


def random_values(*sizes: int) -> torch.Tensor:
    return torch.randn(sizes, dtype=torch.bfloat16, device="cuda")


def summary(times_us: list[float]) -> Timing:
    return {"median_us": statistics.median(times_us), "min_us": min(times_us), "max_us": max(times_us)}


def time_in_turn(enqueue: Callable[[int], object], copies: int, runs: int) -> Timing:
    """The time of one call, from replays of a graph of enqueue(0) to enqueue(copies - 1)."""
    enqueue(0)  # plans and workspaces cannot be made during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for copy in range(copies):
            enqueue(copy)
    marks = [torch.Event("cuda", enable_timing=True) for _ in range(runs + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return summary([1000 * start.elapsed_time(end) / copies for start, end in pairwise(marks)])


def time_attention(backend: SDPBackend, shape: Shape, copies: int, runs: int) -> Timing:
    """The peers get contiguous keys and values, which is the easier task."""
    queries = random_values(shape["sequences"], shape["heads"], shape["queries"], shape["head_dim"])
    kv = random_values(copies, 2, shape["sequences"], shape["kv_heads"], shape["length"], shape["head_dim"])

    def attend(copy: int) -> torch.Tensor:
        # PyTorch aligns its causal mask with the first key; a lone query, which sees every key, must go without.
        causal = shape["queries"] > 1
        return scaled_dot_product_attention(queries, kv[copy, 0], kv[copy, 1], is_causal=causal, enable_gqa=True)

    with sdpa_kernel(backend):
        return time_in_turn(attend, copies, runs)


def time_gemm(shape: Shape, copies: int, runs: int) -> Timing:
    inputs = random_values(shape["rows"], shape["inner"])
    weights = random_values(copies, shape["columns"], shape["inner"])
    output = random_values(shape["rows"], shape["columns"])
    return time_in_turn(lambda copy: torch.matmul(inputs, weights[copy].T, out=output), copies, runs)


class CompiledLlama:
    """transformers' Llama with random weights, a static cache and torch.compile, after a prompt of random tokens."""

    def __init__(self, shape: Shape, steps: int, device: str, dtype: torch.dtype = torch.bfloat16) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM, StaticCache  # which takes many seconds

        config = AutoConfig.for_model(
            "llama",
            vocab_size=shape["vocab"],
            hidden_size=shape["hidden"],
            intermediate_size=shape["intermediate"],
            num_hidden_layers=shape["layers"],
            num_attention_heads=shape["heads"],
            num_key_value_heads=shape["kv_heads"],
            head_dim=shape["head_dim"],
            tie_word_embeddings=bool(shape["tied"]),
            max_position_embeddings=shape["context"] + steps,
        )
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(config, dtype=dtype)  # type: ignore[no-untyped-call]
        self.model = model.eval().requires_grad_(False)
        # It attends over the whole cache, which therefore ends where our context does.
        self.cache = StaticCache(config=config, max_cache_len=shape["context"])
        self.prompt = torch.randint(shape["vocab"], (1, shape["context"] - steps), device=device)
        self.token, self.position = self._next(self.prompt, torch.arange(self.prompt.shape[1], device=device)[None])
        self._compiled = torch.compile(self._next, mode="reduce-overhead", fullgraph=True, dynamic=False)

    def _next(self, tokens: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        output = self.model(tokens, position_ids=positions, past_key_values=self.cache, logits_to_keep=1)
        return output.logits.argmax(-1), positions[:, -1:] + 1

    def step(self) -> None:
        torch.compiler.cudagraph_mark_step_begin()  # type: ignore[no-untyped-call]
        token, position = self._compiled(self.token, self.position)
        self.token.copy_(token)  # the next replay overwrites its outputs
        self.position.copy_(position)


def time_step(shape: Shape, _copies: int, runs: int, device: str = "cuda") -> Timing:
    """Greedy decoding of one sequence. The host waits for a token only at the end of each run of steps."""
    torch.compiler.reset()
    with torch.no_grad():
        llama = CompiledLlama(shape, (runs + 1) * STEPS_IN_RUN, device)
        ends = []
        for _ in range(runs + 1):  # the first compiles the step and captures its graph
            for _ in range(STEPS_IN_RUN):
                llama.step()
            llama.token.item()
            ends.append(time.perf_counter())
    return summary([1e6 * (end - start) / STEPS_IN_RUN for start, end in pairwise(ends)])


# In the order in which they get the budget. cuDNN builds a kernel for each shape, and torch.compile many.
PEERS: list[tuple[str, str, Callable[[Shape, int, int], Timing]]] = [
    ("gemm", "matmul", time_gemm),
    ("prefill", "flash", partial(time_attention, SDPBackend.FLASH_ATTENTION)),
    ("prefill", "cudnn", partial(time_attention, SDPBackend.CUDNN_ATTENTION)),
    ("decode", "flash", partial(time_attention, SDPBackend.FLASH_ATTENTION)),
    ("decode", "cudnn", partial(time_attention, SDPBackend.CUDNN_ATTENTION)),
    ("step", "transformers", time_step),
]


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def measure(report: dict[str, Any], budget_s: float) -> list[dict[str, Timing]]:
    """A peer that fails, or that the budget does not reach, is named and left out."""
    deadline = time.monotonic() + budget_s
    cases = report.get("results", [])
    timings: list[dict[str, Timing]] = [{} for _ in cases]
    for kind, peer, timer in PEERS:
        for case, of_case in zip(cases, timings, strict=True):
            if case["kind"] != kind:
                continue
            title, start = f"{peer} on {kind} ({case['name']})", time.monotonic()
            if start >= deadline and kind != "step":
                say(f"left out {title}: raise --peers-budget")
                continue
            try:
                of_case[peer] = timer(case["shape"], case["copies"], report["runs"])
            except (ImportError, RuntimeError) as error:
                reason = str(error).strip().partition("\n")[0]
                say(f"cannot run {title}: {reason}")
            if (took := time.monotonic() - start) > 1:
                say(f"{title} took {took:.0f} s")
    return timings


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit(f"stoker: PyTorch {torch.__version__} finds no GPU")
    with contextlib.redirect_stdout(sys.stderr):  # libraries print too
        timings = measure(json.loads(sys.argv[1]), float(sys.argv[2]))
    json.dump(timings, sys.stdout)


if __name__ == "__main__":
    main()
