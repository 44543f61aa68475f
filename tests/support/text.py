"""The C++ text code behind a pipe, and tokenizers in the styles of the supported families to compare it on."""

import json
import subprocess

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

from support.paths import TEST_BIN

SAMPLES = [
    "Hello, world! It's 2024, they'RE here, we'll've I'M o'ſ DON'T",
    "def f(x):\n\tif x >= 10_000:\r\n        return [ 1,  22,   333, 4444.5e-3 ]  # done\n\n\n",
    "Привет, мир! Γειά σου κόσμε. مرحبا بالعالم ١٢٣٤ שלום नमस्ते दुनिया १२३ สวัสดีชาวโลก",
    "你好，世界。こんにちは、カタカナ 안녕하세요 \u1112\u1161\u11ab\u1100\u1173\u11af 가\u11a7 ½ Ⅷ ²³",
    "👩\u200d👩\u200d👧\u200d👦 🇫🇷 👍🏽 ❤\ufe0f 𝔘𝔫𝔦 \U0010ffff \ufffd \ufeff",
    "caf\u00e9 cafe\u0301 A\u030a \u212b q\u0307\u0323 \u0958 >\u0338 ▁ ▁▁x Ġ <0x41>",
    " a  b   c \u00a0\u00a0d \u180e\u180e e\u2003\u2028\u3000 \x85 \x0b\x0c \x1c\x1f \u200b \x00\x04\x7f ",
]
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class RefusedError(Exception):
    pass


class Probe:
    def __init__(self):
        self.process = subprocess.Popen([TEST_BIN / "text_probe"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def ask(self, action, **request):
        self.process.stdin.write(json.dumps({"action": action, **request}, default=str).encode() + b"\n")
        self.process.stdin.flush()
        reply = json.loads(self.process.stdout.readline())
        if "error" in reply:
            assert "\n" not in reply["error"]
            raise RefusedError(reply["error"])
        return reply["result"]

    def encode(self, text, framed=False):
        return self.ask("encode", text=text, framed=framed)

    def chat(self, messages=(), tools=None, **variables):
        return self.ask("chat", messages=messages, tools=tools, variables=variables)

    def close(self):
        self.process.communicate()
        assert self.process.returncode == 0


def random_text(rng, extra=()):
    """Scraps of the samples, white space and `extra`, side by side."""

    def scrap():
        sample = rng.choice(SAMPLES)
        start = rng.randrange(len(sample))
        return sample[start : start + rng.choice([1, 1, 2, 4, 12])]

    fillers = [" ", "  ", "\n", *extra]
    return "".join(scrap() if rng.random() < 0.7 else rng.choice(fillers) for _ in range(rng.randrange(16)))


def byte_level(digits, **options):
    tokenizer = Tokenizer(models.BPE(**options))
    # Trained without the pattern, so that merges span its cuts and a wrong cut changes the ids.
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([s[i : i + 4] for s in SAMPLES for i in range(len(s))], trainer)
    split = pre.Split(Regex(WORDS.replace("DIGITS", digits)), "isolated")
    tokenizer.pre_tokenizer = pre.Sequence([split, tokenizer.pre_tokenizer])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def starting_with(tokenizer, bos):
    return processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))])


def llama3():
    file = json.loads(byte_level(r"\p{N}{1,3}", ignore_merges=True).to_str())
    file["model"]["vocab"]["Ġworld"] = len(file["model"]["vocab"])  # no merge leads to it
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.add_special_tokens(["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"])
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(), starting_with(tokenizer, "<|begin_of_text|>")]
    )
    return tokenizer


def qwen():
    tokenizer = byte_level(r"\p{N}")
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|user|>"])
    tokenizer.add_tokens([AddedToken(t, normalized=False) for t in ["<tool_call>", "</tool_call>", "<think>"]])
    return tokenizer


def flagged():
    """Every flag of an added token, and the rarer options of the pre-tokenizers."""
    tokenizer = qwen()
    tokenizer.pre_tokenizer = pre.Sequence([pre.Split(".", "isolated"), pre.Digits(), pre.ByteLevel()])
    tokenizer.add_special_tokens([AddedToken("<l>", lstrip=True), AddedToken("<r>", rstrip=True)])
    tokenizer.add_tokens([AddedToken("or", single_word=True), "<think>>", "fe\u0301", "é!", "你 好"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A <r>", special_tokens=[("<r>", tokenizer.token_to_id("<r>"))]
    )
    return tokenizer


def llama2(metaspace=None, normalized=False):
    trained = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=300, limit_alphabet=60, show_progress=False)
    trained.train_from_iterator([f" {s} <s>".replace(" ", "▁") for s in SAMPLES[:3]], trainer)
    model = json.loads(trained.to_str())["model"]
    special = ["<unk>", "<s>", "</s>"]
    tokens = dict.fromkeys([*special, *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]])
    merges = [tuple(merge) for merge in model["merges"]]
    vocab = {token: i for i, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    if metaspace:
        tokenizer.pre_tokenizer = metaspace
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens([AddedToken(token, normalized=normalized) for token in special])
    tokenizer.post_processor = starting_with(tokenizer, "<s>")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def gemma3(normalized=True):
    """Gemma's pipeline. Its normalizer leaves no space to split at, so only the form without it tries that step."""
    file = json.loads(llama2().to_str())
    file["model"]["vocab"].setdefault("\t", file["model"]["vocab"].pop("<0x09>"))
    file["model"]["vocab"] = {token: i for i, token in enumerate(file["model"]["vocab"])}
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.normalizer = normalizers.Replace(" ", "▁") if normalized else normalizers.Sequence([])
    tokenizer.pre_tokenizer = pre.Split(" " if normalized else "e", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(["<start_of_turn>", "<end_of_turn>"])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ["\n\n", "\n\n\n", "▁▁", "<table>"]])
    return tokenizer


STYLES = {
    "gemma3": gemma3,
    "merged_with_previous": lambda: gemma3(normalized=False),
    "llama3": llama3,
    "qwen": qwen,
    "flagged": flagged,
    "llama2": llama2,
    "metaspace_first": lambda: llama2(pre.Metaspace(prepend_scheme="first", split=False)),
    "metaspace_split": lambda: llama2(pre.Metaspace(prepend_scheme="always", split=True)),
}
