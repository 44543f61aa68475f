"""The manual, parsed, and the commands and flags that `stoker --help` knows."""

import functools
import re
from dataclasses import dataclass

import pytest
from support.paths import ROOT
from support.server import stoker

markdown_it = pytest.importorskip("markdown_it")

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
IN_A_MACHINE = ROOT / "docs/guides/systemd-kubernetes.md"  # tests/cluster follows this one
# The pages that test_guides.py follows from start to end. The blocks of the others are tried one by one.
WALKS = [PAGES[0], *(page for page in PAGES if page.parent.name == "guides" and page != IN_A_MACHINE)]

# Programs that take the place of engines which need a GPU.
ENGINES = ROOT / "tests/docs/stand_ins"

# The commands that no test here runs, and why. The `stoker` commands in these lines are still held against --help.
NOT_RUN = {
    r"^(tools/(quickstart|test|package)|ninja|\.deps/venv/bin/pytest) ": "it would rebuild or rerun what is under test",
    r"^(pip install|apt install|cmake --install|tar) ": "tests/packaging installs in this way",
    r"^(systemctl|kubectl) |^(mkdir|echo .*) /etc/stoker": "tests/cluster runs it in a virtual machine",
    r"^LD_PRELOAD=.*pytest": "it needs a GPU, and is a test itself",
    r"^docker |\| ssh ": "it needs Docker's engine, or another host",
    r"stoker (tune|bench kernels)|stoker-bench-decode|^compute-sanitizer|--quantize fp8|--decode-sms": "it needs a GPU",
    r"stoker bench .*vllm|-m sglang": "it needs that engine and a GPU",
}


@functools.cache
def tokens_of(page):
    return markdown_it.MarkdownIt("commonmark").enable("table").parse(page.read_text())


def inline_tokens(page, *kinds):
    return [child for token in tokens_of(page) for child in token.children or [] if child.type in kinds]


def code_spans(page):
    return [span.content for span in inline_tokens(page, "code_inline")]


@dataclass(frozen=True)
class Block:
    place: str
    language: str  # an indented block counts as "sh"
    text: str


def blocks_of(page):
    return [
        Block(f"{page.name}:{token.map[0] + 1}", token.info.strip() if token.type == "fence" else "sh", token.content)
        for token in tokens_of(page)
        if token.type in ("fence", "code_block")
    ]


BLOCKS = [block for page in PAGES for block in blocks_of(page) if page not in WALKS or block.language == "toml"]


@functools.cache
def help_of(*command):
    """None for a command that this build lacks, as it does the GPU's tools without a CUDA toolkit."""
    result = stoker(*command, "--help", expect=None)
    if "without the CUDA toolkit" in result.stderr:
        return None
    assert result.returncode == 0, result.stderr
    return result.stdout


def subcommands_of(*command):
    listed = (help_of(*command) or "").lower().partition("\nsubcommands:")[2]
    return re.findall(r"^  ([a-z][a-z-]*) ", listed, re.MULTILINE)


def flags_of(*command):
    columns = re.findall(r"^ +((?:-\w, *)?--[\w-]+)", help_of(*command) or "", re.MULTILINE)
    return set(re.findall(r"-[\w-]+", " ".join(columns)))


def all_commands(*command):
    yield command
    for name in subcommands_of(*command):
        yield from all_commands(*command, name)


def check_usage(line):
    """Holds each `stoker ...` in a line against --help: its command, its flags and a benchmark's rows."""
    for arguments in re.findall(r"(?:^|[|;&] *|sudo |-- |bin/|ssh \S+ )stoker +(?=[a-z-])([^|;&#]*)", line):
        words = [word.strip("[]") for word in arguments.partition(" -- ")[0].split()]
        command = ()
        for before, word in zip(["", *words], words, strict=False):
            if subcommands_of(*command) and re.fullmatch(r"[a-z][a-z-]*", word) and not before.endswith("-dir"):
                assert word in subcommands_of(*command), f"there is no `stoker {' '.join([*command, word])}`"
                command += (word,)
            elif re.match(r"--?[a-z]", word) and help_of(*command):
                assert word.partition("=")[0] in flags_of(*command) | flags_of(), f"{command} has no flag {word}"
            elif before == "--only" and word.islower():
                for row in word.split(","):
                    assert f"\n  {row.partition('=')[0]} " in help_of(*command), f"{command} has no row {row}"


def commands_to_run(text):
    """The lines of a block of `sh`, each held against --help, but for those in NOT_RUN."""
    for line in text.replace("\\\n", "").splitlines():
        line = re.sub(r"^(sudo )?(build/(bin/|(?=libexec/)))?", "", line.strip())
        if line and not line.startswith("#"):
            check_usage(line)
            if not any(re.search(pattern, line + " ") for pattern in NOT_RUN):
                yield line
