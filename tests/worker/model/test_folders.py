"""Model folders as people have them, sound and broken, through stoker-model."""

import json
import os
import shutil

import pytest
from support.models import seeded_model, stoker_model

NORM = "model.norm.weight"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(seeded_model("tiny-llama"), tmp_path / "mon modèle")


def sizes(report):
    assert "error" not in report, report
    return {key: value for key, value in report.items() if key not in ("folder", "files")}


def assert_refused(folder, *words):
    report = stoker_model(folder)
    assert report.get("bad_input"), report
    assert all(word in report["error"] for word in words), report
    assert "\n" not in report["error"]


def change_json(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def read_weights(folder):
    contents = (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(contents[:8], "little")
    return json.loads(contents[8:end]), contents[end:]


def write_weights(path, header, data):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def test_describes_the_folder_and_every_file_that_the_engine_reads(folder):
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    expected_files = sorted(map(str, folder.iterdir()))
    (folder / "README.md").touch()
    report = stoker_model(folder)
    assert report["folder"] == str(folder)
    assert sorted(report["files"]) == expected_files
    assert sizes(report) == {
        "weights_bytes": len(read_weights(folder)[1]),
        # A layer has 245,760 weights, which lose a byte each, in 1,536 rows, which gain a float.
        "weights_bytes_fp8": len(read_weights(folder)[1]) - 2 * (245_760 - 4 * 1536),
        "page_bytes": 2 * 2 * 2 * 64 * 64 * 2,  # layers, K and V, heads, tokens, head size, bf16
        "page_bytes_fp8": 2 * 2 * 2 * 64 * 64,
        "page_tokens": 64,
        "max_context": 16384,
    }


@pytest.mark.parametrize("spelling", ["mon modèle", "./mon modèle/", "~/mon modèle", "other/../mon modèle"])
def test_a_path_is_relative_to_the_base_or_to_home(folder, spelling):
    base = "/" if spelling.startswith("~") else folder.parent
    assert stoker_model(spelling, base, env=os.environ | {"HOME": str(folder.parent)})["folder"] == str(folder)


def test_a_config_saved_on_windows_in_another_order_gives_the_same(folder):
    clean = stoker_model(folder)
    config = json.loads((folder / "config.json").read_text()) | {"hidden_size": 128.0}
    (folder / "config.json").write_text(json.dumps(config, indent="\t", sort_keys=True), "utf-8-sig", newline="\r\n")
    assert stoker_model(folder) == clean


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_utf16_is_named(folder, encoding):
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding)
    assert_refused(folder, "config.json", "UTF-16")


def test_links_are_followed_and_a_broken_one_is_named(folder, tmp_path):
    links = tmp_path / "links"
    links.mkdir()
    for file in folder.iterdir():
        (links / file.name).symlink_to(f"../{folder.name}/{file.name}")
    assert sizes(stoker_model(links)) == sizes(stoker_model(folder))
    (folder / "model.safetensors").unlink()
    assert_refused(links, "model.safetensors is a link to", "missing")


def compressed(weights=None, **settings):
    group = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"} | (weights or {})}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"0": group}} | settings


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model_type": "gemma2"}, 'model_type is "gemma2"'),
        ({"model_type": None}, "model_type is missing"),
        ({"model_type": "a\nb"}, "only these architectures are supported: gemma3, gemma3_text, llama,"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, '"awq", but quantised'),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"mlp_bias": True}, "mlp_bias is true"),
        ({"attention_bias": True}, "attention_bias is true"),
        ({"sliding_window": 512}, "sliding_window is 512"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, 'layer_types.1 is "sliding_attention"'),
        ({"layer_types": ["full_attention"]}, "must name 2 layers"),
        ({"is_causal": False}, "is_causal is false"),
        ({"attention_chunk_size": 64}, "attention_chunk_size is 64"),
        ({"num_kv_shared_layers": 1}, "num_kv_shared_layers is 1"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config is"),
        ({"transformers_weights": "other.safetensors"}, 'transformers_weights is "other.safetensors"'),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 64]}}, "only blocks of 128"),
        ({"quantization_config": compressed(format="pack-quantized")}, 'format is "pack-quantized"'),
        ({"quantization_config": compressed(transform_config={"config_groups": {}})}, "transformed weights"),
        ({"quantization_config": compressed({"type": "int"})}, 'weights.type is "int"'),
        ({"quantization_config": compressed({"strategy": "group"})}, 'strategy is "group"'),
        ({"rope_theta": None, "rope_parameters": {"rope_theta": 1e6}}, "hides the rope_theta"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, 'rope_scaling.type is "dynamic"'),
        ({"rope_scaling": {"factor": 4}}, "rope_scaling.rope_type is missing"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling.factor is missing"),
        ({"rope_scaling": None, "rope_parameters": {"rope_type": "longrope"}}, 'parameters.rope_type is "longrope"'),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"rope_interleaved": True}, "rope_interleaved is true"),
        ({"hidden_size": "128"}, 'hidden_size is "128", but it must be a whole number'),
        ({"vocab_size": 2**40}, "vocab_size is 1099511627776"),
        ({"num_key_value_heads": 3}, "must divide the 4 attention heads"),
        ({"head_dim": 63}, "must be even"),
        ({"tie_word_embeddings": "false"}, "must be true or false"),
        ({"intermediate_size": 512}, "has the shape [384, 128], but config.json implies [512, 128]"),
        ({"num_hidden_layers": 1}, "holds model.layers.1."),
    ],
)
def test_a_setting_that_would_change_the_answer_is_refused_by_name(folder, settings, words):
    change_json(folder / "config.json", **settings)
    assert_refused(folder, "config.json", words)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ("tiny-gemma3", {"final_logit_softcapping": 30.0}),
        ("tiny-gemma3", {"attn_logit_softcapping": 50.0}),
        ("tiny-gemma3", {"use_bidirectional_attention": True}),
        ("tiny-gemma3", {"rope_parameters": {"rope_theta": 100.0}}),
        ("tiny-gemma3", {"rope_scaling": {"type": "linear", "factor": 8.0}}),
        ("tiny-qwen3-moe", {"num_experts_per_tok": 17}),
        ("tiny-qwen3-moe", {"num_local_experts": 8}),
        ("tiny-qwen3-moe", {"hidden_act": "gelu_pytorch_tanh"}),
        ("tiny-qwen3-moe", {"layer_types": ["full_attention", "sliding_attention"], "use_sliding_window": True}),
    ],
)
def test_a_familys_own_setting_is_refused_by_name(tmp_path, shape, settings):
    folder = shutil.copytree(seeded_model(shape), tmp_path / "model")
    change_json(folder / "config.json", **settings)
    assert_refused(folder, f"config.json: {next(iter(settings))}")


def test_an_fp8_matrix_needs_its_config_and_scales_that_fit(folder):
    name = "model.layers.0.mlp.down_proj.weight"
    header, data = read_weights(folder)
    begin, end = header[name]["data_offsets"]
    middle = (begin + end) // 2
    header[name] |= {"dtype": "F8_E4M3", "data_offsets": [begin, middle]}
    rest = {"dtype": "BF16", "shape": [128, 192], "data_offsets": [middle, end]}
    write_weights(folder / "model.safetensors", header | {"rest": rest}, data)
    assert_refused(folder, "has the type F8_E4M3", "quantization_config")
    change_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    assert_refused(folder, f"lack the tensor {name}_scale")
    write_weights(folder / "model.safetensors", header | {f"{name}_scale": rest}, data)
    assert_refused(folder, "has the shape [128, 192]", "[128, 1] by rows or [1, 3] by blocks")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_an_lfs_pointer_a_pipe_and_a_missing_file_are_named(folder, name):
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:5af5\nsize 269060552\n")
    assert_refused(folder, name, "Git LFS pointer")
    (folder / name).unlink()
    assert_refused(folder, name)
    os.mkfifo(folder / name)
    assert_refused(folder, name, "not a regular file")


@pytest.mark.parametrize("kept", [0, 5, 100, 100_000, -1])
def test_a_truncated_weight_file_is_named(folder, kept):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:kept])
    assert_refused(folder, "model.safetensors is truncated")


def shifted(entry, by):
    return entry | {"data_offsets": [offset + by for offset in entry["data_offsets"]]}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda entry: {NORM: shifted(entry, -2)}, "overlaps another"),
        (lambda entry: {NORM: shifted(entry, 2**40)}, "follows a gap"),
        (lambda entry: {NORM: shifted(entry, 2**64)}, "data_offsets.0"),
        (lambda entry: {NORM: entry | {"data_offsets": entry["data_offsets"][::-1]}}, "data_offsets.1"),
        (lambda entry: {NORM: entry | {"shape": [127]}}, "take 254 bytes"),
        (lambda entry: {NORM: entry | {"shape": [2**32, 2**32]}}, "shape.1"),
        (lambda entry: {NORM: entry | {"shape": [2, 64]}}, "has the shape [2, 64]"),
        (lambda entry: {NORM: entry | {"dtype": "I16"}}, "has the type I16"),
        (lambda entry: {"norm": entry}, f"lack the tensor {NORM}"),
        (lambda entry: {}, "256 bytes follow its last tensor"),
    ],
)
def test_a_wrong_header_is_refused(folder, change, words):
    header, data = read_weights(folder)
    replacement = change(header.pop(NORM))
    write_weights(folder / "model.safetensors", header | replacement, data)
    assert_refused(folder, words)


def test_a_web_page_in_place_of_the_weights_is_refused(folder):
    (folder / "model.safetensors").write_text("<!doctype html><title>Sign in</title>")
    assert_refused(folder, "not a safetensors file")


def test_shards_must_be_present_distinct_and_inside_the_folder(folder):
    index = folder / "model.safetensors.index.json"
    whole = sizes(stoker_model(folder))
    header, data = read_weights(folder)
    begin = header.pop(NORM)["data_offsets"][0]
    (folder / "model.safetensors").rename(folder / "whole.safetensors")
    write_weights(folder / "a.safetensors", header, data[:begin])
    index.write_text(json.dumps({"weight_map": dict.fromkeys(header, "a.safetensors") | {NORM: "b.safetensors"}}))
    assert_refused(folder, "b.safetensors is missing")

    entry = {"dtype": "BF16", "shape": [128], "data_offsets": [0, 256]}
    write_weights(folder / "b.safetensors", {NORM: entry}, data[begin:])
    report = stoker_model(folder)
    assert sizes(report) == whole
    assert report["files"][-3:] == [str(index), str(folder / "a.safetensors"), str(folder / "b.safetensors")]

    change_json(index, weight_map={NORM: "b.safetensors", "rest": "whole.safetensors"})
    assert_refused(folder, f"both hold {NORM}")
    change_json(index, weight_map={NORM: f"../{folder.name}/whole.safetensors"})
    assert_refused(folder, "in the same folder")


def test_a_path_that_is_no_model_folder_says_what_is_wanted(folder):
    assert_refused(folder / "model.safetensors", "is a file; give the folder")
    assert_refused(folder / "absent", "No such file", "OWNER/NAME")
    assert_refused("", "is empty")
