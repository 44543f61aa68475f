"""chart.py REPORT: draws the output of `stoker bench recovery --json` as SVG, on standard output.

Routes differ a thousandfold, and a stacked bar on a log scale would misstate its parts. So each row has two bars: its
time on a log scale, and its phases as shares of that time. The exit code is 2 for a report that cannot be drawn.
"""

import json
import sys
import textwrap
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

TITLE = "Time to the first correct token"
LABELS = {"criu": "CRIU", "driver_restore": "driver", "rest": "request", "warm_up": "warm-up"}
# Light enough for dark text.
COLOURS = ["#f2b84b", "#7cc0ee", "#6fd0a8", "#f08e6c", "#d7a3dc", "#e9e271", "#a3a8f5", "#f5b5c4", "#a9d46a", "#c9ab8c"]
OTHER, OTHER_COLOUR = "other", "#c4cad1"
LEAST_SHARE = 0.01
LETTERS_IN_A_BAR = 68  # of the phases' labels, across the whole of their panel
# Text stays text, with no formula read into a "$", and a report always gives the same file.
STYLE = {"svg.fonttype": "none", "text.parse_math": False, "svg.hashsalt": "stoker", "font.size": 9}


@dataclass
class Row:
    name: str
    title: str
    ms: float
    phases: dict[str, float]


def shown(text: str, width: int, lines: int = 1) -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return textwrap.fill(printable, width, max_lines=lines, placeholder=" …")


def as_time(ms: float) -> str:
    value, unit = (ms / 1000, "s") if ms >= 999.5 else (ms, "ms")
    return f"{float(f'{value:.3g}'):g} {unit}"


def read_row(name: str, row: dict[str, Any]) -> Row:
    ms = row["figures"]["first token"]["median"]
    if not 0 < ms < 1e9:
        raise ValueError(f"the first token of the row {name} took {ms} ms")
    phases = {LABELS.get(phase, phase): figure["median"] for phase, figure in row["phases"].items()}
    return Row(name, row["title"], ms, {phase: each for phase, each in phases.items() if each >= LEAST_SHARE * ms})


def draw_times(axes: Axes, rows: list[Row]) -> None:
    bars = axes.barh(range(len(rows)), [row.ms for row in rows], height=0.45, color="#59636e", log=True)
    axes.bar_label(bars, [as_time(row.ms) for row in rows], padding=3, weight="bold")
    axes.set_yticks(range(len(rows)), [f"{shown(row.name, 40)}:\n{shown(row.title, 46, 2)}" for row in rows])
    axes.set(xlim=(rows[0].ms / 3, rows[-1].ms * 12), ylim=(len(rows) - 0.5, -0.5))
    axes.set_title("Median, on a log scale", loc="left", size="medium")
    axes.xaxis.set_major_formatter(lambda ms, _position: as_time(ms))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)


def draw_phases(axes: Axes, rows: list[Row]) -> None:
    by_share = sorted((-ms / row.ms, phase) for row in rows for phase, ms in row.phases.items() if phase != OTHER)
    colours = dict(zip(dict.fromkeys(phase for _, phase in by_share), COLOURS, strict=False))
    for y, row in enumerate(rows):
        parts = {phase: ms for phase, ms in row.phases.items() if phase in colours}
        parts[OTHER] = max(0, row.ms - sum(parts.values()))  # medians need not add up
        left = 0.0
        for phase, ms in parts.items():
            share = ms / sum(parts.values())
            bar = axes.barh(y, share, left=left, height=0.6, color=colours.get(phase, OTHER_COLOUR))
            labels = [f"{shown(phase, 20)} {as_time(ms)}", shown(phase, 20)]
            fitting = next((label for label in labels if len(label) + 1 <= share * LETTERS_IN_A_BAR), "")
            axes.bar_label(bar, [fitting], label_type="center", size="small")
            left += share
    keys = [Patch(color=colour, label=shown(phase, 20)) for phase, colour in (colours | {OTHER: OTHER_COLOUR}).items()]
    axes.legend(handles=keys, loc="upper left", bbox_to_anchor=(0, 0), ncols=4, frameon=False, fontsize="small")
    axes.set_title("Its phases, as shares of that time", loc="left", size="medium")
    axes.set_xlim(0, 1)
    axes.axis("off")


def draw(report: dict[str, Any]) -> Figure:
    failed = [name for name, row in report["rows"].items() if row.get("failure")]
    timed = {
        name: row for name, row in report["rows"].items() if name not in failed and "first token" in row["figures"]
    }
    rows = sorted((read_row(name, row) for name, row in timed.items()), key=lambda row: row.ms)
    if not rows:
        raise ValueError("there is nothing to draw: no row of `stoker bench recovery` has timed a first token")

    driver = f", driver {report['driver']}" if report.get("driver") else ""
    setting = shown(f"{report['subject']} on {report['device']}{driver}", 120, 2)
    notes = [f"Failed, and left out: {', '.join(failed)}" if failed else "", report.get("command") or ""]
    figure = Figure(figsize=(10, 2 + 0.52 * len(rows)), layout="constrained")
    figure.suptitle(f"{TITLE}\n{setting}", x=0.01, ha="left")
    figure.supxlabel("\n".join(shown(note, 160, 3) for note in notes if note), x=0.01, ha="left", size="small")
    times, phases = figure.subplots(1, 2, sharey=True, width_ratios=(2, 3))
    draw_times(times, rows)
    draw_phases(phases, rows)
    return figure


def main(report: Path) -> int:
    warnings.filterwarnings("ignore", "Glyph")  # the viewer's fonts draw the text
    matplotlib.style.use(["default", STYLE])
    try:
        figure = draw(json.loads(report.read_bytes()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        print(f"it lacks the key {error}" if isinstance(error, KeyError) else error, file=sys.stderr)
        return 2
    figure.savefig(sys.stdout.buffer, format="svg", metadata={"Title": TITLE, "Date": None, "Creator": None})
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
