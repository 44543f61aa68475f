"""The README and each guide are followed from start to end, and print what they show."""

import re
from contextlib import closing

import pytest
from docs.manual import PAGES, WALKS
from docs.reader import Reader


@pytest.mark.slow
@pytest.mark.usefixtures("smollm")
@pytest.mark.parametrize("page", WALKS, ids=lambda page: page.name)
def test_a_reader_gets_what_the_page_shows(page, tmp_path):
    with closing(Reader(tmp_path)) as reader:
        reader.follow(page)


@pytest.mark.parametrize(
    "blocks",
    [
        "```sh\nstoker restart nobody\n```",
        "```sh\ntrue  # fails\n```",
        "```sh\necho by snapshot in 5 ms\n```\n```text\nby standby in 5 ms\n```",
        "```sh\necho on cpu:0\n```\n```text\non cpu:1\n```",
    ],
)
def test_a_page_that_misleads_fails(blocks, tmp_path):
    (tmp_path / "page.md").write_text(blocks)
    with pytest.raises(AssertionError):
        Reader(tmp_path).follow(tmp_path / "page.md")


def test_the_guides_are_short():
    texts = [re.sub(r"\]\(.*?\)", "", page.read_text()) for page in PAGES if page.parent.name == "guides"]
    assert 0 < len(" ".join(texts).split()) < 5000
