"""Pictures of a run: its losses, and which chunks were active when."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jsparse.atomic import atomic_write
from jsparse.chunks.layout import ChunkLayout
from jsparse.runs.loop import Hook, Loop
from jsparse.runs.summary import headline
from jsparse.store.folder import CHUNK_PLOT, LOSS_PLOT
from jsparse.store.metrics import Row, read_rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Plot(Hook):
    def on_end(self, loop: Loop) -> None:
        loop.check_folder()
        try:
            plot_losses({"loss": read_rows(loop.out)}, loop.out / LOSS_PLOT, headline(loop.job, loop.trainer))
            layout = loop.trainer.method.chunk_layout
            if layout is not None:
                policy = "your policy" if "policy" in loop.job.record.objects else loop.trainer.method.config.policy
                shares = {policy: loop.history.activity.shares}
                plot_activity(shares, layout, loop.trainer.steps, loop.out / CHUNK_PLOT)
        except OSError as error:
            loop.log(f"warning: the plots could not be saved ({error})")


def plot_losses(runs: Mapping[str, Sequence[Row]], path: Path, title: str) -> None:
    """Draw a curve for each run from its rows of `metrics.jsonl`, with dots for the validation losses."""
    figure = _figure(7, 3.8)
    axes = figure.subplots()
    for name, rows in runs.items():
        steps, losses = _column(rows, "loss")
        (curve,) = axes.plot(steps, smoothed(losses), linewidth=1.4, label=name)
        axes.plot(*_column(rows, "val_loss"), "o", color=curve.get_color(), markersize=5)
    axes.set(xlabel="step", ylabel="loss (lines: training, dots: validation)")
    axes.set_title(title, fontsize=9, parse_math=False, wrap=True)
    axes.grid(alpha=0.3)
    axes.legend()
    save_figure(figure, path)


def smoothed(losses: np.ndarray) -> np.ndarray:
    """Return the moving mean of a long curve, and a short one as it is."""
    radius = len(losses) // 50
    if radius < 2:
        return losses
    return np.array([losses[max(0, i - radius) : i + radius + 1].mean() for i in range(len(losses))])


def plot_activity(runs: Mapping[str, np.ndarray], layout: ChunkLayout, steps: int, path: Path) -> None:
    """Draw a panel for each run. Its array `[spans of steps, chunks]` says how often each chunk was active."""
    figure = _figure(1.5 + 4.5 * len(runs), 4.5)
    starts = {_block(layer.weight): layout.offsets[i] for i, layer in reversed(list(enumerate(layout.layers)))}
    for axes, (name, activity) in zip(figure.subplots(1, len(runs), squeeze=False)[0], runs.items(), strict=True):
        axes.imshow(activity.T, aspect="auto", cmap="Blues", vmin=0, vmax=1, extent=(0, steps, layout.n_chunks, 0))
        axes.set_yticks(list(starts.values()), list(starts))
        axes.set(xlabel="step", ylabel="chunks, by block (dark: active)", title=name)
    save_figure(figure, path)


def _figure(width: float, height: float) -> "Figure":
    """Matplotlib is imported here, so that the start of a run does not wait for it."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def _block(weight: str) -> str:
    """Return the first number in a weight's name. A layer outside any list stands for itself."""
    return next(filter(str.isdecimal, weight.split(".")), weight.rpartition(".")[0])


def _column(rows: Sequence[Row], key: str) -> tuple[np.ndarray, np.ndarray]:
    pairs = np.array([(row["step"], row[key]) for row in rows if row.get(key) is not None]).reshape(-1, 2)
    return pairs[:, 0], pairs[:, 1]


def save_figure(figure: "Figure", path: Path) -> None:
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=110)
