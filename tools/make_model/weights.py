"""Seeded weights, scaled so that the output depends on the context while rounding errors stay small."""

import functools
import json
import math
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from make_model.shapes import Shape
from make_model.tokenizer import SPECIAL_TOKENS

DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}
SHARD_VALUES = 1 << 29
BLOCK_VALUES = 1 << 19
POOL_VALUES = 1 << 20

EMBEDDING_DEVIATION = 0.125
# Of the attention scores. Near 0 attention is uniform; above 3 each layer multiplies the rounding errors.
SCORE_DEVIATION = 2.0
LOGIT_DEVIATION = 3.0
# Of a router's logits. A token's last expert then has a small share, so it matters little which of a near tie wins.
ROUTER_DEVIATION = 3.0
# What all the layers together may add to the residual stream, in units of the embedding.
BRANCH_GAIN = 1.5


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    deviation: float
    mean: float = 0.0
    quiet_rows: int = 0  # this many rows at the end are eight times smaller

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def layer_tensors(shape: Shape, prefix: str) -> Iterator[Tensor]:
    gemma = shape.family == "gemma3_text"  # its files hold each norm's weights less 1

    def linear(name: str, rows: int, columns: int, gain: float) -> Tensor:
        return Tensor(f"{prefix}.{name}.weight", (rows, columns), gain / math.sqrt(columns))

    def norm(name: str, size: int, gain: float = 1.0) -> Tensor:
        return Tensor(f"{prefix}.{name}.weight", (size,), 0.2 * gain, mean=gain - 1 if gemma else gain)

    def mlp(name: str, intermediate: int) -> Iterator[Tensor]:
        yield linear(f"{name}.gate_proj", intermediate, shape.hidden, 1.0)
        yield linear(f"{name}.up_proj", intermediate, shape.hidden, 1.0)
        yield linear(f"{name}.down_proj", shape.hidden, intermediate, branch_gain)

    q_size, kv_size = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    qk_gain = math.sqrt(SCORE_DEVIATION)
    branch_gain = BRANCH_GAIN * EMBEDDING_DEVIATION / math.sqrt(shape.layers)
    yield norm("input_layernorm", shape.hidden)
    for name, rows, gain in (("q", q_size, qk_gain), ("k", kv_size, qk_gain), ("v", kv_size, 1.0)):
        yield linear(f"self_attn.{name}_proj", rows, shape.hidden, gain)
        if shape.family == "qwen2":
            yield Tensor(f"{prefix}.self_attn.{name}_proj.bias", (rows,), 0.2 * gain)
        if shape.family in ("qwen3", "qwen3_moe", "gemma3_text") and name != "v":
            yield norm(f"self_attn.{name}_norm", shape.head_dim, gain)
    yield linear("self_attn.o_proj", shape.hidden, q_size, branch_gain)
    if gemma:
        output_gain = branch_gain * math.sqrt(shape.hidden)  # as the embedding is scaled
        yield norm("post_attention_layernorm", shape.hidden, output_gain)
        yield norm("post_feedforward_layernorm", shape.hidden, output_gain)
    yield norm("pre_feedforward_layernorm" if gemma else "post_attention_layernorm", shape.hidden)
    if experts := shape.settings.get("num_experts"):
        yield linear("mlp.gate", experts, shape.hidden, ROUTER_DEVIATION)
        for expert in range(experts):
            yield from mlp(f"mlp.experts.{expert}", shape.settings["moe_intermediate_size"])
    else:
        yield from mlp("mlp", shape.intermediate)


def model_tensors(shape: Shape) -> Iterator[Tensor]:
    # Quiet rows keep the special tokens' logits near zero, so that an answer runs to its length limit.
    for name in ("model.embed_tokens",) if shape.tied else ("model.embed_tokens", "lm_head"):
        yield Tensor(f"{name}.weight", (shape.vocab, shape.hidden), EMBEDDING_DEVIATION, quiet_rows=len(SPECIAL_TOKENS))
    for layer in range(shape.layers):
        yield from layer_tensors(shape, f"model.layers.{layer}")
    # Its signs are random: otherwise tied embeddings would make every token predict itself.
    deviation = LOGIT_DEVIATION / EMBEDDING_DEVIATION / math.sqrt(shape.hidden)
    yield Tensor("model.norm.weight", (shape.hidden,), deviation, mean=-1.0 if shape.family == "gemma3_text" else 0.0)


def to_bf16(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    """Gives values that float16 also holds exactly, so the data type does not change the model."""
    on_grid = (np.round(values * 2.0**24) / 2.0**24).astype(np.float32)
    return (on_grid.view(np.uint32) >> 16).astype(np.uint16)


def encode(bits: NDArray[np.uint16], dtype: str) -> NDArray[Any]:
    if dtype == "bf16":
        return bits
    return (bits.astype(np.uint32) << 16).view(np.float32).astype(DTYPES[dtype])


class Source:
    """Random values at the speed of a copy: windows on one pool of normal values, with signs from another."""

    def __init__(self, seed: int) -> None:
        random = np.random.default_rng(seed)
        normal = random.standard_normal(POOL_VALUES, dtype=np.float32)
        self._seed = seed
        self._signs = (random.integers(0, 2, POOL_VALUES, dtype=np.uint16) << 15).astype(np.uint16)
        self._pool = functools.cache(lambda deviation: to_bf16(normal * deviation))

    def blocks(self, tensor: Tensor) -> Iterator[NDArray[np.uint16]]:
        random = np.random.default_rng([self._seed, zlib.crc32(tensor.name.encode())])
        if len(tensor.shape) == 1:
            yield to_bf16(random.normal(tensor.mean, tensor.deviation, tensor.size).astype(np.float32))
            return
        quiet = tensor.quiet_rows * tensor.shape[1]
        for size, deviation in ((tensor.size - quiet, tensor.deviation), (quiet, tensor.deviation / 8)):
            for done in range(0, size, BLOCK_VALUES):
                count = min(BLOCK_VALUES, size - done)
                value, sign = random.integers(0, POOL_VALUES - count, 2)
                yield self._pool(deviation)[value : value + count] ^ self._signs[sign : sign + count]


def value_bytes(dtype: str) -> int:
    return 4 if dtype == "f32" else 2


def write_shard(path: Path, tensors: list[Tensor], source: Source, dtype: str) -> None:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in tensors:
        begin, end = end, end + tensor.size * value_bytes(dtype)
        entries[tensor.name] = {"dtype": dtype.upper(), "shape": tensor.shape, "data_offsets": [begin, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors:
            for block in source.blocks(tensor):
                file.write(encode(block, dtype).data)


def split_into_shards(tensors: Iterator[Tensor]) -> dict[str, list[Tensor]]:
    shards = [[next(tensors)]]
    for tensor in tensors:
        if sum(other.size for other in shards[-1]) + tensor.size > SHARD_VALUES:
            shards.append([])
        shards[-1].append(tensor)
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def write_weights(shape: Shape, folder: Path, seed: int, dtype: str) -> None:
    """Writes the shards side by side, because the kernel lets one thread at a time write to a file."""
    shards = split_into_shards(model_tensors(shape))
    source = Source(seed)
    with ThreadPoolExecutor(len(shards)) as threads:
        list(threads.map(lambda name: write_shard(folder / name, shards[name], source, dtype), shards))
    if len(shards) > 1:
        index = {
            "metadata": {"total_size": sum(tensor.size for tensor in model_tensors(shape)) * value_bytes(dtype)},
            "weight_map": {tensor.name: name for name, tensors in shards.items() for tensor in tensors},
        }
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
