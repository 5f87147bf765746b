"""Held-out loss against seconds."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from jsparse.bench.quality import Outcome
from jsparse.runs.plots import save_figure


def plot_quality(outcomes: Mapping[str, Outcome], path: Path, title: str) -> None:
    """A line for each recipe at its best rate: the mean over the seeds, in a band from the worst to the best."""
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, outcome in outcomes.items():
        # The loss before the first step is the same for all, and would flatten the rest.
        seconds, losses = np.array([(trial.seconds[1:], trial.losses[1:]) for trial in outcome.best]).swapaxes(0, 1)
        (line,) = axes.plot(seconds.mean(axis=0), losses.mean(axis=0), "o-", markersize=4, label=name)
        axes.fill_between(
            seconds.mean(axis=0), losses.min(axis=0), losses.max(axis=0), color=line.get_color(), alpha=0.2
        )
    axes.set(xlabel="seconds of training", ylabel="held-out loss", title=title)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
    save_figure(figure, path)
