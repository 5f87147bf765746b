"""The picture of a comparison: a panel for each measure that some run has, and a colour for each run."""

import itertools
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FormatStrFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from jsparse.atomic import atomic_write
from jsparse.runs.comparison import Outcome
from jsparse.runs.hooks.plot import smoothed

_MARK = "jsparse compare"
_CURVES = {
    "val_loss": "Validation loss",
    "val_exact_match": "Exact match",
    "val_token_accuracy": "Token accuracy",
    "val_ranking_accuracy": "Ranking accuracy",
    "forgetting": "Forgetting: rise of the loss on other text",
    "loss": "Training loss",
}
_BARS = {"seconds": ("Time of the whole run, s", 1), "peak_bytes": ("Peak memory, GiB", 2**30)}
_COLUMNS = 3
_LINES = "-", "--", ":", "-."
_WIDE_RANGE = 8  # Losses that fall by more than this factor get a logarithmic axis.

Style = dict[str, Any]
"""The `color` and `linestyle` of a run."""


def check_plot_path(path: Path) -> None:
    """Refuse a name that is not a PNG file's, and a file that is not an earlier comparison."""
    if path.suffix.lower() != ".png":
        raise ValueError(f"`plot` is a PNG file; give a name that ends in .png, not {path}")
    if path.is_file():
        with path.open("rb") as file:
            if f"Software\0{_MARK}".encode() not in file.read(256):
                raise ValueError(f"`plot` {path} exists, and is not an earlier comparison; give another name")


def write_plot(outcomes: Sequence[Outcome], labels: Sequence[str], warnings: Sequence[str], path: Path) -> None:
    with atomic_write(path) as file, matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        draw(outcomes, labels, warnings).savefig(file, format="png", dpi=110, metadata={"Software": _MARK})


def draw(outcomes: Sequence[Outcome], labels: Sequence[str], warnings: Sequence[str]) -> Figure:
    curves = [key for key in _CURVES if any(outcome.curve(key) for outcome in outcomes)] or ["loss"]
    bars = [key for key in _BARS if any(key in outcome.results for outcome in outcomes)]
    if len(curves) + len(bars) > 2 * _COLUMNS:
        curves.remove("loss")
    count = len(curves) + len(bars)
    columns = 2 if count == 4 else min(count, _COLUMNS)
    rows, legend_rows = -(-count // columns), -(-len(labels) // columns)
    figure = Figure(figsize=(max(4.2 * columns, 7), 3.3 * rows + 0.25 * legend_rows + 0.5))
    figure.set_layout_engine("constrained", w_pad=0.1, h_pad=0.1)
    styles: list[Style] = [{"color": f"C{number}", "linestyle": line} for line in _LINES for number in range(10)]
    runs = list(zip(outcomes, itertools.cycle(styles), strict=False))
    for place, key in enumerate([*curves, *bars], 1):
        (_draw_bars if key in _BARS else _draw_curves)(figure.add_subplot(rows, columns, place), runs, key)
    handles = [Line2D([], [], linewidth=2.5, **style) for _, style in runs]
    names = list(map(_drawable, labels))
    figure.legend(handles, names, loc="outside lower center", ncols=min(len(labels), columns), frameon=False)
    if warnings:
        lines = (textwrap.fill(f"Warning: {warning}", 38 * max(columns, 2)) for warning in warnings)
        figure.suptitle("\n".join(lines), color="firebrick")
    return figure


def _draw_curves(axes: Axes, runs: Sequence[tuple[Outcome, Style]], key: str) -> None:
    """A dot marks the step that each run stands for."""
    for outcome, style in runs:
        curve = outcome.curve(key)
        values = smoothed(np.array(list(curve.values()))) if key == "loss" else list(curve.values())
        axes.plot(list(curve), values, linewidth=1.4, **style)
        if key != "loss" and outcome.step in curve:
            axes.plot(outcome.step, curve[outcome.step], "o", color=style["color"])
    drawn = [value for outcome, _ in runs for value in outcome.curve(key).values()]
    if key.endswith(("_accuracy", "_match")):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_ylim(max(axes.get_ylim()[0], -0.02), min(axes.get_ylim()[1], 1.02))
    elif key.endswith("loss") and drawn and 0 < _WIDE_RANGE * min(drawn) < max(drawn):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(drawn) < 1e3 * min(drawn) else (1,)))
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.set_xlabel("step")
    axes.set_title(_CURVES[key], fontsize=11)
    axes.grid(alpha=0.3)


def _draw_bars(axes: Axes, runs: Sequence[tuple[Outcome, Style]], key: str) -> None:
    title, unit = _BARS[key]
    for number, (outcome, style) in enumerate(runs, 1):
        results = outcome.results
        size = results.get(key, 0) / unit
        bound = "\N{LESS-THAN OR EQUAL TO} " if key == "peak_bytes" and results.get("peak_is_bound") else ""
        text = f"{bound}{size:,.1f}" if key in results else "not recorded"
        axes.bar_label(axes.barh(number, size, 0.6, color=style["color"]), [text], padding=3)
    axes.set_yticks(range(1, len(runs) + 1))
    axes.set(ylabel="run", ylim=(len(runs) + 0.7, 0.3), xlim=(0, 1.2 * axes.get_xlim()[1]))
    axes.set_title(title, fontsize=11)


def _drawable(text: str) -> str:
    """Escape the characters that the font lacks, which would all be drawn as the same box."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return "".join(
        char if char.isprintable() and font.get_char_index(ord(char)) else ascii(char)[1:-1] for char in text
    )
