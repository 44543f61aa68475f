"""The shapes of model that can be written, and their config.json."""

from dataclasses import dataclass, field
from typing import Any

CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
}


@dataclass(frozen=True)
class Shape:
    family: str
    vocab: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    rope_theta: float
    tied: bool
    settings: dict[str, Any] = field(default_factory=dict)  # further keys of config.json

    def config(self) -> dict[str, Any]:
        """In the spelling of transformers 4, which version 5 also reads."""
        return {
            "architectures": [CLASSES[self.family]],
            "model_type": self.family,
            "vocab_size": self.vocab,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "rms_norm_eps": 1e-5 if self.family == "llama" else 1e-6,
            "max_position_embeddings": self.context,
            "rope_theta": self.rope_theta,
            "tie_word_embeddings": self.tied,
            **self.settings,
        }


def llama3_rope(factor: float) -> dict[str, Any]:
    scaling = {"rope_type": "llama3", "factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return {"rope_scaling": scaling | {"original_max_position_embeddings": 8192}}


def experts(count: int, per_token: int, intermediate: int) -> dict[str, Any]:
    return {
        "num_experts": count,
        "num_experts_per_tok": per_token,
        "moe_intermediate_size": intermediate,
        "norm_topk_prob": True,
    }


YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 256}}
TINY_GEMMA = {"sliding_window": 100, "sliding_window_pattern": 2, "query_pre_attn_scalar": 168}

SHAPES = {
    # family, vocab, hidden, intermediate, layers, heads, KV heads, head size, context, RoPE base, tied embeddings
    "smollm2-135m": Shape("llama", 49152, 576, 1536, 30, 9, 3, 64, 8192, 1e5, True),
    "llama-3.2-1b": Shape("llama", 128256, 2048, 8192, 16, 32, 8, 64, 131072, 5e5, True, llama3_rope(32.0)),
    "llama-3.1-8b": Shape("llama", 128256, 4096, 14336, 32, 32, 8, 128, 131072, 5e5, False, llama3_rope(8.0)),
    "gemma-3-1b": Shape("gemma3_text", 262144, 1152, 6912, 26, 4, 1, 256, 32768, 1e6, True, {"sliding_window": 512}),
    "qwen3-30b-a3b": Shape("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 128, 40960, 1e6, False, experts(128, 8, 768)),
    "tiny-llama": Shape("llama", 1024, 128, 384, 2, 4, 2, 64, 16384, 5e5, False, llama3_rope(2.0)),
    "tiny-mistral": Shape("mistral", 1024, 128, 384, 2, 2, 1, 128, 8192, 1e4, False, {"sliding_window": 100}),
    "tiny-qwen2": Shape("qwen2", 1024, 192, 384, 2, 3, 1, 64, 8192, 1e6, True),
    "tiny-qwen3": Shape("qwen3", 1024, 128, 384, 3, 2, 1, 128, 8192, 1e6, True),
    "tiny-qwen3-moe": Shape("qwen3_moe", 1024, 128, 384, 2, 2, 1, 128, 8192, 1e6, False, experts(16, 6, 64) | YARN),
    "tiny-gemma3": Shape("gemma3_text", 1024, 128, 384, 3, 2, 1, 256, 8192, 1e6, True, TINY_GEMMA),
}
