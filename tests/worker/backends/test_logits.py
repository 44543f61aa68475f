"""Whole-model logits against transformers in float32. The yardstick is the error that transformers makes in bf16,
or for FP8 the error that it makes when its projections, or its keys and values, are rounded to FP8.
"""

import copy
import json
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from support.models import seeded_model
from support.paths import TEST_BIN

ALLOWED_ERROR = 2.0  # in units of that yardstick
SHORT_PROMPT = 150
LONG_PROMPT = 1500
DECODED = 6


@dataclass(frozen=True)
class Run:
    chunk: int = 512
    copies: int = 1
    prompt: int = SHORT_PROMPT
    zeroed: str = "nothing"

    @property
    def positions(self):
        return list(range(self.prompt - 1, self.prompt + DECODED))


def model_logits(folder, device, precision, lines):
    script = "".join(" ".join(map(str, line)) + "\n" for line in lines)
    command = [TEST_BIN / "model_logits", folder, device, precision]
    result = subprocess.run(command, input=script.encode(), capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return np.frombuffer(result.stdout, np.float32)


def our_logits(folder, device, tokens, runs, precision):
    """For each run, [copy][position][vocab]."""
    lines = [[run.chunk, run.copies, run.prompt, run.zeroed, *tokens[: run.prompt + DECODED]] for run in runs]
    copies = np.cumsum([run.copies for run in runs])
    return np.split(model_logits(folder, device, precision, lines).reshape(copies[-1], DECODED + 1, -1), copies[:-1])


def fp8_product(rows, weight, bias=None):
    """The product of both factors after PyTorch has rounded their rows to FP8."""
    import torch

    def rounded(rows):
        scale = rows.float().abs().amax(-1, keepdim=True) / 448
        return (rows / scale).to(torch.float8_e4m3fn).float() * scale

    return torch.nn.functional.linear(rounded(rows), rounded(weight), None if bias is None else bias.float()).to(
        rows.dtype
    )


def fp8_linear(module, inputs, _output):
    return fp8_product(inputs[0], module.weight, module.bias)


def fp8_experts(module, inputs, output):
    rows, chosen, shares = inputs
    total = 0
    for expert in range(module.num_experts):
        gate, up = fp8_product(rows, module.gate_up_proj[expert]).chunk(2, -1)
        share = (shares * (chosen == expert)).sum(-1, keepdim=True).float()
        total = total + share * fp8_product(module.act_fn(gate) * up, module.down_proj[expert])
    return total.to(output.dtype)


def reference_logits(folder, device, tokens, positions, precision):
    """By position, in bf16 or FP8 and in float32, with the same weights."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    class Fp8Cache(DynamicCache):
        def update(self, keys, values, *rest, **named):
            rounded = (each.to(torch.float8_e4m3fn).to(each.dtype) for each in (keys, values))
            return super().update(*rounded, *rest, **named)

    torch.set_num_threads(1)  # its threads spin, which is slow on cores that other tests share
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, experts_implementation="eager").to(
        device
    )

    def forward(cache=None):
        kept = torch.tensor(positions, device=device)
        with torch.no_grad():
            logits = model(
                torch.tensor([tokens], device=device),
                logits_to_keep=kept,
                past_key_values=cache,
                use_cache=cache is not None,
            ).logits
        return dict(zip(positions, logits[0].float().cpu().numpy(), strict=True))

    hooks = [
        module.register_forward_hook(hook)
        for name, module in model.named_modules()
        for ending, hook in (("_proj", fp8_linear), (".experts", fp8_experts))
        if precision == "fp8" and name.endswith(ending)
    ]
    rounded = forward(Fp8Cache() if precision == "fp8-kv" else None)
    for hook in hooks:
        hook.remove()
    model.float()
    exact = forward()
    model.to("meta")
    torch.cuda.empty_cache()
    return rounded, exact


def worst_error(logits, exact):
    """The largest root mean square error at any position."""
    return np.sqrt(np.mean((logits - exact) ** 2, axis=-1)).max()


def check_logits(folder, device, tokens, zeroed_tensors, precision="bf16", reference=None):
    """The intact runs come last, so they also show that the damaged ones failed by their own damage.
    `reference` is the folder for transformers, if that is another.
    """
    runs = [Run(zeroed=zeroed) for zeroed in ("page", *zeroed_tensors) if zeroed_tensors]
    runs += [Run(chunk=47, copies=3), Run(prompt=len(tokens) - DECODED)]
    results = our_logits(folder, device, tokens, runs, precision)
    positions = sorted({p for run in runs for p in run.positions})
    rounded, exact = reference_logits(reference or folder, device, tokens, positions, precision)

    errors = {}
    for run, logits in zip(runs, results, strict=True):
        theirs, truth = (np.stack([by_position[p] for p in run.positions]) for by_position in (rounded, exact))
        errors[run] = float(worst_error(logits, truth) / worst_error(theirs, truth))
    report = "\n".join(f"{folder.name} {run}: {error:.2f} times the yardstick" for run, error in errors.items())
    print(report)
    assert all(error <= ALLOWED_ERROR for run, error in errors.items() if run.zeroed == "nothing"), report
    assert all(error > ALLOWED_ERROR for run, error in errors.items() if run.zeroed != "nothing"), report


def random_tokens(prompt, vocab=1000):
    return np.random.default_rng(0).integers(0, vocab, prompt + DECODED).tolist()


def test_real_smollm2(smollm):
    from tokenizers import Tokenizer

    text = " ".join(f"Boiler {n} was lit at {n * 7 % 12 + 1} o'clock and burns {n * 37 % 90} kg." for n in range(20))
    tokens = Tokenizer.from_file(str(smollm / "tokenizer.json")).encode(text).ids[: SHORT_PROMPT + DECODED]
    check_logits(smollm, "cpu", tokens, ["model.layers.15.mlp.down_proj.weight"])


EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 50}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


# No size is a multiple of a vector's width.
SMALL = {"vocab_size": 1001, "hidden_size": 108, "intermediate_size": 150, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 6, "num_key_value_heads": 2, "initializer_range": 0.1}


def save_small_model(folder, family, config, dtype="bfloat16", shard_size="1GB"):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **copy.deepcopy(config)))
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms start as ones and biases as zeros, which would hide mistakes
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)


def change_config(folder, settings, without=()):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps({key: config[key] for key in config if key not in without} | settings)
    )


@pytest.mark.parametrize(
    ("family", "settings", "dtype", "shard_size", "zeroed"),
    [
        ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": False}, "float32", "100KB", "q_proj.weight"),
        ("llama", {"num_key_value_heads": 6, "tie_word_embeddings": True}, "float16", "1GB", "v_proj.weight"),
        ("qwen2", {"num_key_value_heads": 1, "tie_word_embeddings": True}, "bfloat16", "1GB", "k_proj.bias"),
        ("qwen3", {"head_dim": 40}, "bfloat16", "100KB", "k_norm.weight"),
        ("mistral", {"sliding_window": 100}, "bfloat16", "1GB", "v_proj.weight"),
        (
            "gemma3_text",
            {"head_dim": 40, "query_pre_attn_scalar": 30, "sliding_window": 100},
            "float32",
            "1GB",
            "v_proj.weight",
        ),
        ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}, "bfloat16", "100KB", "k_norm.weight"),
    ],
    ids=["llama3-f32-sharded", "llama-f16-tied", "qwen2", "qwen3-sharded", "mistral", "gemma3-f32", "qwen3-moe"],
)
def test_small_model_that_transformers_writes(tmp_path, family, settings, dtype, shard_size, zeroed):
    save_small_model(tmp_path, family, SMALL | settings, dtype, shard_size)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard_size == "100KB")
    check_logits(tmp_path, "cpu", random_tokens(300), [f"model.layers.0.self_attn.{zeroed}"])


YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20}
LINEAR = {"rope_type": "linear", "factor": 8.0}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),  # the files have an output matrix of their own
        ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
        ("llama", {"rope_scaling": LINEAR, "rope_theta": 300.0}),
        ("llama", {"rope_parameters": LLAMA3_ROPE, "original_max_position_embeddings": 16}),
        ("llama", {"rope_parameters": LLAMA3_ROPE, "rope_scaling": {}}),
        ("llama", {"rope_scaling": YARN}),
        ("llama", {"rope_scaling": YARN | {"beta_fast": 4, "beta_slow": 0.5, "truncate": False}}),
        ("llama", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("llama", {"rope_scaling": YARN | {"attention_factor": 0.7, "factor": None}}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
        ("qwen3", {"use_sliding_window": True, **ALTERNATING}),
        ("mistral", {"head_dim": 18, **ALTERNATING}),
        ("gemma3_text", {"rope_scaling": LINEAR, "rope_theta": 3e3, "rope_local_base_freq": 50.0, **ALTERNATING}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 20, "norm_topk_prob": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(value),
)
def test_a_key_written_by_hand_does_what_it_does_in_transformers(tmp_path, family, settings):
    save_small_model(tmp_path, family, SMALL | (EXPERTS if family == "qwen3_moe" else {}))
    run = [[512, 1, SHORT_PROMPT, "nothing", *random_tokens(SHORT_PROMPT)]]
    before = model_logits(tmp_path, "cpu", "bf16", run)
    change_config(tmp_path, settings, without=("rope_parameters", "layer_types"))
    check_logits(tmp_path, "cpu", random_tokens(SHORT_PROMPT), [])
    assert np.array_equal(model_logits(tmp_path, "cpu", "bf16", run), before) == ("tie_word_embeddings" in settings)


def test_the_language_model_of_a_gemma_that_reads_images(tmp_path):
    text = SMALL | ALTERNATING | {"head_dim": 40}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    save_small_model(tmp_path, "gemma3", {"text_config": text, "vision_config": vision})
    check_logits(tmp_path, "cpu", random_tokens(SHORT_PROMPT), ["model.layers.0.mlp.up_proj.weight"])


def store_in_fp8(source, folder, rows, columns, scale_name):
    """Copies a model with a scale for each block of its projections. Returns a copy in bf16 of the same numbers."""
    import torch
    from safetensors.torch import load_file, save_file

    plain = load_file(source / "model.safetensors")
    stored = dict(plain)
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        height, width = plain[name].shape
        block = (min(rows, height), min(columns, width))
        scales = torch.nn.functional.max_pool2d(plain[name].float().abs()[None], block, ceil_mode=True)[0] / 448
        scales *= 1 + torch.arange(scales.numel()).reshape(scales.shape) % 3  # so that a neighbour's scale is wrong
        each = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:height, :width]
        stored[name] = (plain[name] / each).to(torch.float8_e4m3fn)
        stored[name.replace("weight", scale_name)] = scales
        plain[name] = (stored[name].float() * each).bfloat16()
    for place, tensors in ((folder, stored), (folder.with_name("widened"), plain)):
        shutil.copytree(source, place)
        save_file(tensors, place / "model.safetensors", {"format": "pt"})
    return folder.with_name("widened")


WHOLE = 1 << 30
BY_CHANNEL = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}
FP8_FILES = {
    "tensor": (WHOLE, WHOLE, "weight_scale", {"quant_method": "fp8"}),
    "channel": (
        1,
        WHOLE,
        "weight_scale",
        {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"0": BY_CHANNEL}},
    ),
    "block": (
        128,
        128,
        "weight_scale_inv",
        {"quant_method": "fp8", "weight_block_size": [128, 128], "dequantize": True},
    ),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layout", FP8_FILES)
def test_files_that_are_already_fp8(tmp_path, layout, device):
    *scaling, quantization = FP8_FILES[layout]
    folder = tmp_path / layout
    widened = store_in_fp8(seeded_model("tiny-qwen3"), folder, *scaling)
    change_config(folder, {"quantization_config": quantization})
    tokens = random_tokens(SHORT_PROMPT)
    # transformers reads the other layouts only with further packages.
    check_logits(folder, device, tokens, [], reference=folder if layout == "block" else widened)
    check_logits(folder, device, tokens, [], precision="fp8", reference=widened)


def seeded_case(shape, device, tensor, *marks):
    return pytest.param(shape, device, f"model.layers.{tensor}", marks=marks, id=f"{shape}-{device}")


@pytest.mark.parametrize(
    ("shape", "device", "zeroed"),
    [
        seeded_case("tiny-llama", "cpu", "1.self_attn.k_proj.weight"),
        seeded_case("tiny-qwen2", "cpu", "0.self_attn.q_proj.bias", pytest.mark.slow),
        seeded_case("tiny-qwen3", "cpu", "1.self_attn.q_norm.weight", pytest.mark.slow),
        seeded_case("tiny-gemma3", "cpu", "1.self_attn.q_norm.weight"),
        seeded_case("tiny-qwen3-moe", "cpu", "0.mlp.gate.weight"),
        seeded_case("smollm2-135m", "cpu", "15.mlp.down_proj.weight", pytest.mark.slow),
        seeded_case("tiny-qwen2", "cuda:0", "0.self_attn.q_proj.bias", pytest.mark.gpu),
        seeded_case("tiny-qwen3", "cuda:0", "1.self_attn.q_norm.weight", pytest.mark.gpu),
        seeded_case("tiny-mistral", "cuda:0", "1.self_attn.k_proj.weight", pytest.mark.gpu),
        seeded_case("tiny-gemma3", "cuda:0", "1.self_attn.q_norm.weight", pytest.mark.gpu),
        seeded_case("tiny-qwen3-moe", "cuda:0", "0.mlp.gate.weight", pytest.mark.gpu),
        seeded_case("gemma-3-1b", "cuda:0", "13.mlp.down_proj.weight", pytest.mark.gpu),
        seeded_case("smollm2-135m", "cuda:0", "15.mlp.down_proj.weight", pytest.mark.gpu),
        seeded_case("llama-3.2-1b", "cuda:0", "8.mlp.down_proj.weight", pytest.mark.gpu),
        seeded_case("llama-3.1-8b", "cuda:0", "16.mlp.down_proj.weight", pytest.mark.gpu),
    ],
)
def test_seeded_model(shape, device, zeroed):
    check_logits(seeded_model(shape), device, random_tokens(LONG_PROMPT), [zeroed])


@pytest.mark.parametrize(
    ("shape", "device", "zeroed"),
    [
        seeded_case("tiny-qwen2", "cpu", "0.mlp.down_proj.weight"),
        seeded_case("tiny-qwen2", "cuda:0", "0.mlp.down_proj.weight", pytest.mark.gpu),
        seeded_case("tiny-qwen3", "cuda:0", "0.mlp.down_proj.weight", pytest.mark.gpu),
        seeded_case("tiny-qwen3-moe", "cpu", "0.mlp.gate.weight", pytest.mark.slow),
        seeded_case("tiny-qwen3-moe", "cuda:0", "0.mlp.gate.weight", pytest.mark.gpu),
        # In these models, one lost tensor or page does little more harm than FP8's rounding.
        pytest.param("tiny-gemma3", "cuda:0", None, marks=pytest.mark.gpu),
        pytest.param("llama-3.2-1b", "cuda:0", None, marks=pytest.mark.gpu),
    ],
)
def test_seeded_model_in_fp8(shape, device, zeroed):
    check_logits(seeded_model(shape), device, random_tokens(LONG_PROMPT), [zeroed] if zeroed else [], precision="fp8")


@pytest.mark.parametrize(
    ("shape", "device", "zeroed"),
    [
        seeded_case("tiny-qwen2", "cpu", "0.mlp.down_proj.weight"),
        seeded_case("tiny-qwen2", "cuda:0", "0.mlp.down_proj.weight", pytest.mark.gpu),
        seeded_case("tiny-qwen3", "cuda:0", "0.mlp.down_proj.weight", pytest.mark.gpu),
        pytest.param("tiny-gemma3", "cuda:0", None, marks=pytest.mark.gpu),
    ],
)
def test_seeded_model_with_an_fp8_cache(shape, device, zeroed):
    check_logits(seeded_model(shape), device, random_tokens(LONG_PROMPT), [zeroed] if zeroed else [], "fp8-kv")


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp8", "fp8-kv"])
def test_fp8_against_bf16_on_real_text(smollm, precision):
    """With -s it prints the figures of docs/internals/kernels.md."""
    from tokenizers import Tokenizer

    text = Path(__file__).with_name("boiler_room.txt").read_text()
    tokens = Tokenizer.from_file(str(smollm / "tokenizer.json")).encode(text).ids
    run = [1, 1, 1, "nothing", *tokens[:-1]]
    bf16, fp8 = (model_logits(smollm, "cpu", each, [run]).reshape(len(tokens) - 1, -1) for each in ("bf16", precision))
    exact, rounded = log_softmax(bf16), log_softmax(fp8)

    difference = fp8 - bf16
    error = np.sqrt(difference.var(-1).mean())  # a shift of all logits changes nothing
    agreement = np.mean(bf16.argmax(-1) == fp8.argmax(-1))
    divergence = (np.exp(exact) * (exact - rounded)).sum(-1).mean()
    before, after = (np.exp(-each[np.arange(len(each)), tokens[1:]].mean()) for each in (exact, rounded))
    print(
        f"{precision}, {len(bf16)} tokens: logits differ by {error:.3f} "
        f"(their deviation is {np.sqrt(bf16.var(-1).mean()):.2f}), "
        f"top-1 agreement {agreement:.1%}, KL {divergence:.4f}, perplexity {before:.2f} in bf16 and {after:.2f} in FP8"
    )
    assert 0 < divergence < 0.05
    assert agreement > 0.85
    assert after < 1.05 * before
