"""The manual names all that there is, and nothing that there is not."""

import json
import os
import re
from urllib.parse import unquote

import pytest
from docs.manual import PAGES, all_commands, check_usage, code_spans, flags_of, help_of, inline_tokens, tokens_of
from support.paths import PATH_WITH_THIS_PYTHON, ROOT
from support.server import stoker

DOCS = ROOT / "docs"
PATH_IN_THE_CHECKOUT = r"(tools|tests|config|cmake|packaging|docs|supervisor|kernels|worker|ipc)/[a-z0-9_./-]*"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())

# Commands whose flags are not in cli.md.
PAGES_OF_FLAGS = {
    ("bench", "recovery"): ["internals/benchmarks.md"],
    ("bench", "serve"): ["internals/benchmarks.md"],
    ("bench", "kernels"): ["internals/kernels.md", "internals/attention.md"],
    ("snapshot", "export"): ["reference/snapshots.md"],
    ("tune",): ["internals/tuning.md"],
}


def anchors_of(page):
    """As GitHub makes them."""
    tokens = tokens_of(page)
    titles = [tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_lead_somewhere(page):
    for link in inline_tokens(page, "link_open", "image"):
        address = unquote(link.attrGet("href") or link.attrGet("src"))
        if "://" not in address:
            path, _, anchor = address.partition("#")
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), address
            assert not anchor or anchor in anchors_of(target), address


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.attrGet("href").partition("#")[0] for link in inline_tokens(PAGES[0], "link_open")}
    assert [page.name for page in PAGES[1:] if page not in linked] == []


@each_page
def test_the_commands_and_files_in_its_text_exist(page):
    for span in code_spans(page):
        check_usage(span)
        if path := re.match(PATH_IN_THE_CHECKOUT, span):
            assert (ROOT / path[0]).exists(), span


@pytest.mark.parametrize("slip", ["stoker statos", "sudo stoker snapshot ls", "stoker logs chat --folow"])
def test_a_slip_in_a_command_is_noticed(slip):
    with pytest.raises(AssertionError):
        check_usage(slip)


def test_every_command_and_flag_is_documented():
    cli = (DOCS / "reference/cli.md").read_text()
    missing = []
    for command in all_commands():
        pages = [DOCS / name for name in PAGES_OF_FLAGS.get(command, [])]
        text = cli + "".join(page.read_text() for page in pages if page.exists())
        if "`" + " ".join(command) not in cli:
            missing.append(" ".join(command))
        missing += [" ".join([*command, flag]) for flag in flags_of(*command) - {"-h", *re.findall(r"-[\w-]+", text)}]
    assert not missing, ", ".join(sorted(missing))


@pytest.mark.parametrize("benchmark", ["recovery", "serve"])
def test_every_row_of_a_benchmark_is_documented(benchmark):
    rows = re.findall(r"^  (\S+) ", help_of("bench", benchmark).partition("Rows,")[2], re.MULTILINE)
    assert rows and not set(rows) - set(code_spans(DOCS / "internals/benchmarks.md"))


def test_the_keys_in_the_manual_are_those_of_the_parser():
    source = "".join(file.read_text() for file in (ROOT / "config").glob("*.cpp"))
    parsed = set(re.findall(r'\{"([a-z_]+)",\s+\[\]', source))
    assert {"listen", "max_body", "replicas", "model", "command"} < parsed
    missing = parsed - set(code_spans(DOCS / "reference/configuration.md"))
    assert not missing, ", ".join(sorted(missing))
    in_tables = re.findall(r"^\| `([a-z_]+)`", (DOCS / "reference/configuration.md").read_text(), re.MULTILINE)
    assert not {key for key in in_tables if f'"{key}"' not in source}


def test_the_chart_and_the_table_of_recoveries_show_the_saved_report(tmp_path):
    flags = ["--from", DOCS / "internals/recovery.json", "--svg", tmp_path / "chart.svg"]
    stoker("bench", "recovery", *flags, env=os.environ | {"PATH": PATH_WITH_THIS_PYTHON})
    assert (tmp_path / "chart.svg").read_text() == (DOCS / "internals/recovery.svg").read_text()

    report = json.loads((DOCS / "internals/recovery.json").read_text())
    page = (DOCS / "internals/benchmarks.md").read_text()
    assert report["command"] in page and report["driver"] in page

    def shown(ms):
        return f"{ms:,.{int(ms < 10)}f}"

    for name, row in report["rows"].items():
        if figure := row["figures"].get("first token"):
            cells = [cell.strip() for cell in re.search(rf"^\| (`{name}`: .*)\|$", page, re.MULTILINE)[1].split("|")]
            assert cells[1:3] == [shown(figure["median"]), shown(figure["worst"])]
            phases = re.findall(r"`(\w+)` ([\d,.]*\d)", cells[-1])
            assert bool(phases) == bool(row["phases"])
            assert phases == [(phase, shown(row["phases"][phase]["median"])) for phase, _ in phases]


def test_no_help_text_holds_the_name_of_a_type():
    for command in all_commands():
        assert not re.findall(r"\b(?:U?INT|FLOAT|[A-Z][a-z]+Report|std::\w+)\b", help_of(*command) or ""), command
