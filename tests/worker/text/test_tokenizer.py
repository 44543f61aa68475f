import json
import random
import unicodedata

import pytest
from support.text import SAMPLES, STYLES, RefusedError, llama2, qwen, random_text
from tokenizers import Tokenizer


@pytest.fixture(params=["smollm", *STYLES])
def reference(request, load):
    """A tokenizer of each style, which the probe has loaded too."""
    if request.param == "smollm":
        tokenizer = Tokenizer.from_file(str(request.getfixturevalue("smollm") / "tokenizer.json"))
    else:
        tokenizer = STYLES[request.param]()
    facts = load(tokenizer)
    assert facts["size"] == tokenizer.get_vocab_size()
    assert facts["special"] == sorted(i for i, token in tokenizer.get_added_tokens_decoder().items() if token.special)
    return tokenizer


def test_ids_equal_the_reference(probe, reference):
    rng = random.Random(1)
    added = [token.content for token in reference.get_added_tokens_decoder().values()]
    extra = [*added, *(token[:-1] for token in added[:2])]
    for i, text in enumerate(["", " ", *SAMPLES, *(random_text(rng, extra) for _ in range(400))]):
        framed = i % 2 == 0
        assert probe.encode(text, framed) == reference.encode(text, add_special_tokens=framed).ids, ascii(text)


def test_streamed_text_equals_decode(probe, reference):
    rng = random.Random(2)
    size = reference.get_vocab_size()
    for _ in range(300):
        ids = reference.encode(random_text(rng)).ids
        for _ in range(rng.randrange(4)):
            stray = rng.choice([rng.randrange(300), rng.randrange(size), size + rng.randrange(-12, 3)])
            ids.insert(rng.randint(0, len(ids)), stray)
        ids = ids[: rng.randint(0, len(ids))]
        assert "".join(probe.ask("stream", ids=ids)) == reference.decode(ids), ids


def test_a_limit_refuses_exactly_the_texts_with_more_tokens(probe, reference):
    for text in [*SAMPLES, "or" * 40_000, " " * 70_000]:
        count = len(probe.encode(text))
        assert [probe.ask("fits", text=text, most=most) for most in (0, count - 1, count)] == [False, False, True]


def test_a_character_comes_with_its_last_byte(probe, load):
    load(qwen())
    ids = probe.encode("aꙮ")
    assert probe.ask("stream", ids=[*ids, -1, 2**31 - 1, ids[1]]) == ["a", "", "", "ꙮ", "", "", "", "\ufffd"]


def test_a_continuation_keeps_its_first_space(probe, load):
    load(llama2())
    ids = probe.encode("world")
    assert "".join(probe.ask("stream", ids=ids)) == "world"
    assert "".join(probe.ask("stream", ids=ids, continuation=True)) == " world"


def test_normalized_special_tokens_are_sought_in_normalized_text(probe, load):
    reference = llama2(normalized=True)
    load(reference)
    for text in ["<s>a", "a </s> b", "a</s>b"]:
        assert probe.encode(text, framed=True) == reference.encode(text).ids


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["or", " ", " \n", "7", "\u0307\u0323", "<|im_"])
def test_a_megabyte_run_equals_the_reference(probe, reference, unit):
    text = unit * (2**20 // len(unit.encode())) + "x"
    assert probe.encode(text) == reference.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("unit", ["or", " ", "\u0307\u0323"])
def test_a_megabyte_run_comes_back_whole(probe, load, unit):
    """Quadratic work anywhere would run into the test's time limit."""
    reference = qwen()
    load(reference)
    text = unit * (2**20 // len(unit.encode())) + "x"
    assert reference.decode(probe.encode(text)) == reference.normalizer.normalize_str(text)


@pytest.mark.slow
def test_every_character_is_classed_and_composed_as_in_the_reference(probe, load):
    reference = qwen()
    load(reference)
    # Unicode 3.2 is the one version that every Python carries.
    known = [chr(c) for c in range(0x30000) if unicodedata.ucd_3_2_0.category(chr(c)) not in ("Cn", "Cs", "Co")]
    for start in range(0, len(known), 500):
        text = "".join(f"or{c}ld 20{c}24  {c}, 가{c}\u0323\u0301" for c in known[start : start + 500])
        assert probe.encode(text) == reference.encode(text, add_special_tokens=False).ids, ascii(known[start])


def merges_as_strings(file):
    file["model"]["merges"] = [" ".join(merge) for merge in file["model"]["merges"]]
    return json.dumps(file)


@pytest.mark.parametrize(
    "save",
    [
        merges_as_strings,
        lambda file: json.dumps(file, sort_keys=True),
        lambda file: "\ufeff" + json.dumps(file, indent="\t", ensure_ascii=False).replace("\n", "\r\n"),
    ],
)
def test_the_spelling_of_the_file_does_not_matter(probe, tmp_path, save):
    reference = llama2()
    (tmp_path / "tokenizer.json").write_bytes(save(json.loads(reference.to_str())).encode())
    probe.ask("load_tokenizer", folder=tmp_path)
    for text in SAMPLES:
        assert probe.encode(text, framed=True) == reference.encode(text).ids


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("tokenizer_config.json", {"eos_token": "<|im_end|>", "bos_token": None}),
        ("tokenizer_config.json", {"eos_token": {"__type": "AddedToken", "content": "<|im_end|>"}}),
        ("special_tokens_map.json", {"eos_token": {"content": "<|im_end|>"}}),
    ],
)
def test_eos_comes_from_the_config(load, tmp_path, name, contents):
    reference = qwen()
    assert load(reference)["eos"] == -1
    (tmp_path / name).write_text(json.dumps(contents))
    assert load(reference)["eos"] == reference.token_to_id("<|im_end|>")


def test_tokens_that_only_the_config_adds_follow_in_order(probe, load, tmp_path):
    size = qwen().get_vocab_size()
    added = {size + 1: {"content": "<b>"}, size: {"content": "<a>", "special": True}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    assert load(qwen())["special"][-1] == size
    assert probe.encode("<a><b>") == [size, size + 1]


def split_on(pattern, behavior="Isolated"):
    return {"pre_tokenizer": {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": {"type": "Unigram", "vocab": [["a", 0.0]]}}, 'model.type "Unigram" is not supported'),
        ({"model": {"vocab": {"a": 0}, "dropout": 0.1}}, "model.dropout 0.1 is not supported"),
        ({"model": {"vocab": {"a": 0}, "merges": ["a b"]}}, 'token "b", which is not in the vocabulary'),
        ({"model": {"vocab": {"a": 0, "b": 0}}}, "two tokens have the id 0"),
        ({"model": {"vocab": {"a": 4_000_000_000}}}, "above the limit"),
        ({"model": {"vocab": {"a": -1}}}, "expected a token id"),
        ({"model": {"vocab": {"a": [0]}}}, "expected a token id"),
        ({"model": {"vocab": {"a": 0}, "merges": [["a", "a", "a"]]}}, "expected a list of pairs"),
        ({"model": {}}, "model.vocab is missing"),
        ({"normalizer": {"type": "NFKC"}}, 'normalizer.type "NFKC" is not supported'),
        ({"pre_tokenizer": {"type": "Whitespace"}}, 'pre_tokenizer.type "Whitespace" is not supported'),
        ({"pre_tokenizer": None}, "neither a ByteLevel pre-tokenizer nor byte_fallback"),
        (split_on("a", "Removed"), 'behavior "Removed" is not supported'),
        (split_on(r"\w+"), r'"\w" in a pre-tokenizer'),
        (split_on("(a"), "pattern is not valid"),
        ({"post_processor": {"type": "BertProcessing"}}, '"BertProcessing" is not supported'),
        ({"decoder": {"type": "WordPiece"}}, 'decoder.type "WordPiece" is not supported'),
        ({"added_tokens": [{"content": 7}]}, "added_tokens.0.content is 7, but it must be a string"),
        ('{"model": {"vocab": {"a": 0, "b', "where the file ends"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (None, "has no tokenizer.json"),
    ],
)
def test_a_bad_file_is_refused_by_name(probe, tmp_path, change, message):
    if isinstance(change, dict):
        change = json.dumps(json.loads(qwen().to_str()) | change)
    if change:
        (tmp_path / "tokenizer.json").write_text(change)
    with pytest.raises(RefusedError) as refusal:
        probe.ask("load_tokenizer", folder=tmp_path)
    assert message in str(refusal.value)
    assert str(tmp_path) in str(refusal.value)
