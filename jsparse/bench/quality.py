"""Held-out loss of real runs at equal wall time, which shows what a faster step is worth, or at equal steps."""

import dataclasses
import itertools
import json
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jsparse.config.run import RunConfig
from jsparse.config.settings import Settings, kinds, typed

EVALUATIONS = 5
"""How often a run measures its held-out loss after the first step."""
MORE_RATES = 4
"""The most learning rates that a search adds to those that it begins with."""
PILOT_STEPS = 100


def parse_recipe(text: str) -> Settings:
    """Read settings that are written as `lora=16,optimizer=muon`. A word without a value names the `method`."""
    values: dict[str, Any] = {}
    for item in text.split(","):
        name, value = item.split("=", 1) if "=" in item else ("method", item)
        try:
            values[name] = json.loads(value)
        except ValueError:
            values[name] = value
    return typed(values, kinds(RunConfig), Path(f"`recipes` {text}"))


class Trial(NamedTuple):
    """One run. The lists have an entry for each evaluation, and a loss that was not finite is `None`."""

    learning_rate: float
    seed: int
    seconds: list[float]
    """The time spent on steps so far. Compilation, the first step, evaluations and the save are left out."""
    losses: list[float | None]
    other_losses: list[float | None]
    """The losses on other text. Their rise is what a pretrained model forgot."""

    @property
    def loss(self) -> float:
        return math.inf if self.losses[-1] is None else self.losses[-1]


class Outcome(NamedTuple):
    """All runs of one recipe."""

    steps: int
    sweep: list[Trial]
    """The first seed at every learning rate."""
    repeats: list[Trial]
    """The further seeds."""

    @property
    def best(self) -> list[Trial]:
        """Every seed at the learning rate with the lowest mean loss. If any were repeated, only those count."""
        rates = sorted({trial.learning_rate for trial in self.repeats or self.sweep})
        by_rate = [[trial for trial in self.sweep + self.repeats if trial.learning_rate == rate] for rate in rates]
        return min(by_rate, key=_mean_loss)

    @property
    def loss(self) -> float:
        return _mean_loss(self.best)

    @property
    def seconds(self) -> float:
        return statistics.fmean(trial.seconds[-1] for trial in self.best)

    @property
    def bracketed(self) -> bool:
        """Whether both a lower and a higher learning rate were tried and did worse."""
        return self.sweep[0].learning_rate < self.best[0].learning_rate < self.sweep[-1].learning_rate


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Gives every recipe the same `seconds`, or the same `steps` if those are given."""

    train: Callable[..., object]
    """`jsparse.train` or `jsparse.tune`, with the settings that all recipes share."""
    seconds: float
    steps: int | None
    log: Callable[[str], None]

    def run(self, name: str, settings: Settings, rates: Sequence[float], seeds: int) -> Outcome:
        """Search for the recipe's best learning rate from `rates`, or else from its own, and run that with `seeds`."""
        steps = self.count_steps(settings)

        def run_at(rate: float | None, seed: int) -> Trial:
            trial = self.trial(settings | ({} if rate is None else {"learning_rate": rate}), steps, seed)
            self.log(
                f"{name}, learning rate {trial.learning_rate:g}, seed {seed}: "
                f"loss {trial.loss:.4f} after {steps:,} steps in {trial.seconds[-1]:.1f} s"
            )
            return trial

        outcome = Outcome(steps, _search(run_at, () if "learning_rate" in settings else rates), [])
        # A learning rate at the edge of stability can win with one seed and break with another. So the next best
        # gets the further seeds too, as long as its first seed beats the best mean.
        for first in sorted(outcome.sweep, key=lambda trial: trial.loss):
            if outcome.repeats and first.loss >= outcome.loss:
                break
            outcome.repeats.extend([run_at(first.learning_rate, seed) for seed in range(1, seeds)])
        return outcome

    def count_steps(self, settings: Settings) -> int:
        """Find the steps that fill the time. A second pilot run allows for steps whose cost changes during a run."""
        if self.steps is not None:
            return self.steps
        steps = PILOT_STEPS
        for _ in range(2):
            pilot = self.trial(settings, steps, seed=0)
            if pilot.losses[-1] is None:
                raise ValueError("a run that was to time a recipe has diverged; give it a lower `learning_rate`")
            steps = max(round(steps * self.seconds / pilot.seconds[-1]), 2 * EVALUATIONS)
        return steps

    def trial(self, settings: Settings, steps: int, seed: int, out: Path | None = None) -> Trial:
        """Train once, into `out` or a temporary folder."""
        heard: list[tuple[float, dict[str, Any]]] = []
        reporting = {"log_interval": 1, "eval_interval": math.ceil(steps / EVALUATIONS), "save_interval": 0}
        with tempfile.TemporaryDirectory() as folder:
            try:
                self.train(
                    **settings | reporting | {"steps": steps, "seed": seed, "eval_at_start": True},
                    out=out or Path(folder, "run"),
                    callback=lambda row: heard.append((time.perf_counter(), row)),
                    log=None,
                )
            except ValueError as error:
                if "diverged" not in str(error):
                    raise
                heard.append((time.perf_counter(), {"step": steps, "lr": None, "val_loss": None}))
        rows = [row for _, row in heard]
        evaluated = [row for row in rows if "val_loss" in row]
        if not evaluated:
            raise ValueError("the runs have no validation data to be compared on; give more data")
        peak = max(row["lr"] or 0 for row in rows)
        return Trial(
            settings.get("learning_rate", float(f"{peak:.3g}")),
            seed,
            _seconds_at_evaluations(heard),
            [row["val_loss"] for row in evaluated],
            [row["other_loss"] for row in evaluated if "other_loss" in row],
        )


def plot_quality(outcomes: Mapping[str, Outcome], path: Path, title: str) -> None:
    """Draw each recipe at its best learning rate: the mean over the seeds, in a band from the worst to the best."""
    from matplotlib.figure import Figure

    from jsparse.runs.hooks.plot import save_figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, outcome in outcomes.items():
        if math.isfinite(outcome.loss):
            # The loss before the first step is the same for all, and would flatten the rest.
            seconds = np.mean([trial.seconds[1:] for trial in outcome.best], axis=0)
            losses = np.array([trial.losses[1:] for trial in outcome.best], float)
            (line,) = axes.plot(seconds, losses.mean(axis=0), "o-", markersize=4, label=name)
            axes.fill_between(seconds, losses.min(axis=0), losses.max(axis=0), color=line.get_color(), alpha=0.2)
    axes.set(xlabel="seconds of training", ylabel="held-out loss", title=title)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
    save_figure(figure, path)


def _seconds_at_evaluations(heard: Sequence[tuple[float, Mapping[str, Any]]]) -> list[float]:
    """Sum the time between the rows. That before step 1 is compilation, and that before a loss is its evaluation."""
    spent, seconds = 0.0, [0.0]
    for (before, _), (now, row) in itertools.pairwise(heard):
        if "val_loss" in row:
            seconds.append(spent)
        elif row["step"] > 1:
            spent += now - before
    return seconds


def _search(run_at: Callable[[float | None, int], Trial], rates: Sequence[float]) -> list[Trial]:
    """Try `rates`, or the recipe's own and its double. While the best of several is at an end, halve or double it."""
    sweep = [run_at(rate, 0) for rate in sorted(set(rates))]
    if not sweep:
        own = run_at(None, 0)
        sweep = [own, run_at(2 * own.learning_rate, 0)]
    for _ in range(MORE_RATES if len(sweep) > 1 else 0):
        best = min(sweep, key=lambda trial: trial.loss)
        if best is sweep[0]:
            sweep.insert(0, run_at(best.learning_rate / 2, 0))
        elif best is sweep[-1]:
            sweep.append(run_at(best.learning_rate * 2, 0))
        else:
            break
    return sweep


def _mean_loss(trials: Sequence[Trial]) -> float:
    return statistics.fmean(trial.loss for trial in trials)
