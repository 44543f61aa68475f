"""The chart of `stoker bench recovery --svg`."""

import io
import json
import os
import random
import runpy
from xml.etree import ElementTree

import pytest
from support.paths import LIBEXEC, PATH_WITH_THIS_PYTHON
from support.server import stoker

matplotlib = pytest.importorskip("matplotlib")


def report_of(rows, **keys):
    def as_row(ms, phases):
        phases = {name: {"median": each} for name, each in phases.items()}
        return {"title": "", "figures": {"first token": {"median": ms}}, "phases": phases}

    return {"subject": "m", "device": "d", "rows": {name: as_row(*row) for name, row in rows.items()}} | keys


@pytest.fixture(scope="module")
def draw():
    """Gives the panels of times and of phases, and the texts of the SVG."""
    chart = runpy.run_path(str(LIBEXEC / "chart.py"))

    def draw(report):
        picture = io.BytesIO()
        with matplotlib.rc_context(chart["STYLE"]):
            figure = chart["draw"](report)
            figure.savefig(picture, format="svg")
        return *figure.axes, list(ElementTree.fromstring(picture.getvalue()).itertext())

    return draw


@pytest.fixture
def command(tmp_path):
    def command(report, expect, path=PATH_WITH_THIS_PYTHON):
        (tmp_path / "report.json").write_bytes(report)
        flags = ["--from", "report.json", "--svg", "chart.svg"]
        return stoker("bench", "recovery", *flags, cwd=tmp_path, env=os.environ | {"PATH": path}, expect=expect).stderr

    return command


def test_times_are_on_a_log_scale_and_phases_are_shares(draw):
    rows = {"slow": (19_000, {"a": 14_250, "b": 4_750}), "fast": (1.9, {"a": 0.95, "tiny": 0.001}), "mid": (190, {})}
    times, phases, texts = draw(report_of(rows))
    assert [text for text in texts if text.endswith(":")] == ["fast:", "mid:", "slow:"]
    assert {"1.9 ms", "190 ms", "19 s", "b 4.75 s", "other"} < set(texts) and "tiny" not in texts
    assert times.get_xscale() == "log" and [bar.get_width() for bar in times.patches] == [1.9, 190, 19_000]
    assert [bar.get_width() for bar in phases.patches] == pytest.approx([0.5, 0.5, 1, 0.75, 0.25, 0])


@pytest.mark.filterwarnings("ignore:Glyph")
def test_any_text_and_times_give_a_sound_chart(draw):
    choices = random.Random(1)
    pieces = ["<script>", "&amp;", "]]>", '"', "\x00", "\x1b", "\n", "\uffff", "é", "🦀", " ", "word", "$\\frac{$"]

    def words():
        return "".join(choices.choices(pieces, k=choices.choice([1, 5, 300])))

    def time():
        return 10 ** choices.uniform(-3, 8)

    for _ in range(3):
        rows = {words(): (time(), {words(): time() for _ in range(choices.randrange(15))}) for _ in range(4)}
        assert len(draw(report_of(rows, subject=words(), device=words(), command=words()))[0].patches) == len(rows)
    assert "<b>&amp; $a$ on d" in draw(report_of({"a": (1, {})}, subject="<b>&amp; $a$"))[2]


def test_a_report_with_a_byte_order_mark_is_drawn(command, tmp_path):
    command(json.dumps(report_of({"a": (7, {})}), indent=1).replace("\n", "\r\n").encode("utf-8-sig"), expect=0)
    assert ">7 ms<" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize(
    ("report", "path", "words"),
    [
        (report_of({}), PATH_WITH_THIS_PYTHON, "report.json: there is nothing to draw"),
        (report_of({"a": (-1, {})}), PATH_WITH_THIS_PYTHON, "report.json: the first token of the row a took -1 ms"),
        (report_of({"a": (1, {})}), "/nowhere", "--svg needs a python3 on PATH that has Matplotlib"),
    ],
    ids=["no rows", "bad time", "no python"],
)
def test_what_cannot_be_drawn_gets_one_line_and_leaves_the_old_chart(command, tmp_path, report, path, words):
    (tmp_path / "chart.svg").write_text("old")
    errors = command(json.dumps(report).encode(), expect=2, path=path)
    assert words in errors and errors.count("\n") == 1
    assert (tmp_path / "chart.svg").read_text() == "old"
