"""Follows the guide to systemd and Kubernetes by the rules of tests/docs/reader.py, one section at a time."""

import re
import shlex

from docs.manual import IN_A_MACHINE, tokens_of
from docs.reader import is_shown
from support.paths import SMOLLM

MODEL = "/srv/tiny"


def blocks_under(title):
    heading = None
    tokens = tokens_of(IN_A_MACHINE)
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            heading = tokens[index + 1].content
        elif token.type == "fence" and heading == title:
            yield token.info, token.content.replace(SMOLLM, MODEL)


def follow(title, shell):
    """`shell` runs a line, which must succeed, and returns its result."""
    output = None
    for language, text in blocks_under(title):
        if language == "sh":
            output = "".join(shell(line).stdout for line in text.splitlines())
            print(text, output, sep="\n")
        elif language == "toml":
            shell(f"printf %s {shlex.quote(text)} >" + re.match(r"# (\S+)\n", text)[1])
        else:
            missing = [line for line in text.splitlines() if line and not is_shown(line, output)]
            assert not missing, f"{title} shows {missing}, but the output was:\n{output}"
    assert output is not None, f"the guide has no commands under {title}"
