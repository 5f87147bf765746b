"""`jsparse compare`."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tyro
from rich.cells import cell_len

from jsparse.cli.spelling import log_aside
from jsparse.config.settings import Settings
from jsparse.printable import Verbatim, format_size, printable
from jsparse.store.folder import read_record
from jsparse.store.measurements import format_measurement, measurement_name, measurements_among
from jsparse.store.metrics import format_loss

_WIDEST_CELL = 44
_MISSING = "-"

Results = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Options:
    """Show runs side by side, in a table and a plot: loss, score, forgetting, time, memory and differing settings."""

    runs: tyro.conf.Positional[tuple[str, ...]]
    """The folders of two or more runs."""
    plot: str = "compare.png"
    """The PNG file to write. It replaces only an earlier comparison."""
    json: bool = False
    """Print one JSON object in place of the table."""


def run(options: Options) -> None:
    if len(options.runs) < 2:
        raise ValueError("a comparison needs two runs or more; give their folders")
    for name in options.runs:
        read_record(Path(name).expanduser())  # A wrong path is named before JAX loads.
    from jsparse.runs import comparison, comparison_plot

    plot = Path(options.plot).expanduser()
    comparison_plot.check_plot_path(plot)
    outcomes = list(map(comparison.read_outcome, options.runs))
    labels = [f"{number}: {name}" for number, name in enumerate(_cells(list(map(os.path.normpath, options.runs))), 1)]
    results, settings = [outcome.results for outcome in outcomes], comparison.differing_settings(outcomes)
    warnings = list(comparison.warnings(outcomes))
    if options.json:
        runs = zip(options.runs, results, settings, strict=True)
        described = [{"run": name, **of_run, "settings": differing} for name, of_run, differing in runs]
        print(json.dumps({"runs": described, "warnings": warnings}))
    else:
        print(_aligned([["", *labels], *_result_rows(results), *_setting_rows(settings)]))
        print("".join(f"\nwarning: {_one_line(warning)}" for warning in warnings), flush=True)
    comparison_plot.write_plot(outcomes, labels, comparison.validation_warnings(outcomes), plot)
    log_aside(Verbatim(f"The plot is in {plot}"))


def _result_rows(results: Sequence[Results]) -> Iterator[list[str]]:
    """Yield a row for each measure that some run has."""

    def row(title: str, key: str, written: Callable[[Results], str]) -> Iterator[list[str]]:
        if any(key in of_run for of_run in results):
            yield [_one_line(title), *(_one_line(written(run)) if key in run else _MISSING for run in results)]

    def measured(key: str) -> Iterator[list[str]]:
        return row(measurement_name(key), key, lambda run: format_measurement(key, run[key]))

    yield from row("best step", "step", lambda run: f"{run['step']:,} of {run['steps']:,}")
    yield from row("validation loss at step 0", "val_loss_before", lambda run: format_loss(run["val_loss_before"]))
    for key in measurements_among(key for of_run in results for key in of_run):
        if key != "val_loss_before":
            yield from measured(key)
    yield from row("forgetting", "forgetting", lambda run: f"{run['forgetting']:+.4f}")
    yield from row("time", "seconds", lambda run: f"{run['seconds']:,.1f} s")
    yield from row("targets a second", "tokens_per_second", lambda run: f"{run['tokens_per_second']:,.0f}")
    yield from row("peak memory", "peak_bytes", _peak)
    yield from row("devices", "devices", lambda run: run["devices"])


def _peak(results: Results) -> str:
    size = format_size(results["peak_bytes"])
    return f"at most {size}" if results["peak_is_bound"] else size


def _setting_rows(settings: Sequence[Settings]) -> Iterator[list[str]]:
    if settings[0]:
        yield [""] * (1 + len(settings))
    for name in settings[0]:
        yield [f"--{name}", *_cells([_written(of_run[name]) for of_run in settings])]


def _written(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(_written, value))
    if isinstance(value, bool):
        return "on" if value else "off"
    return _MISSING if value is None else str(value)


def _cells(texts: Sequence[str]) -> list[str]:
    """Return `texts` as cells of one row. Long ones lose the folders that all share, and then their middle."""
    cells = list(map(_one_line, texts))
    if max(map(len, cells)) <= _WIDEST_CELL // 2:
        return cells
    shared = os.path.commonprefix([cell for cell in cells if cell != _MISSING]).rpartition(os.sep)[0]  # noqa: RUF071
    if shared:
        cells = [cell.replace(shared + os.sep, f"...{os.sep}") for cell in cells]
    side = _WIDEST_CELL // 2 - 1
    short = [cell if len(cell) <= _WIDEST_CELL else f"{cell[:side]}...{cell[-side:]}" for cell in cells]
    return short if len(set(short)) == len(set(cells)) else cells


def _one_line(text: str) -> str:
    return printable("".join(char if char.isprintable() else ascii(char)[1:-1] for char in text))


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    padded = ([cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)] for row in rows)
    return "\n".join("   ".join(row).rstrip() for row in padded)
