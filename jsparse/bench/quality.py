"""Held-out loss at equal wall time, which shows what a faster step is worth, or at equal steps."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jsparse.bench.recipes import Recipe
from jsparse.bench.shapes import Shape
from jsparse.bench.train import compile_steady, time_step
from jsparse.config.training import Execution, Sparsity
from jsparse.data.batches import Examples, ShuffledEpochs
from jsparse.data.dataset import Dataset
from jsparse.training.loop import advance
from jsparse.training.state import TrainState
from jsparse.training.trainer import Trainer

POINTS = 5
"""Measurements of the held-out loss in a run."""

MORE_RATES = 4
"""The most rates that a search adds to those it is given."""

HostWeights = dict[str, np.ndarray]


class Trial(NamedTuple):
    rate: float
    seed: int
    seconds: list[float]
    """Time in the loop at each measurement. Compilation and evaluation are left out."""
    losses: list[float]
    other_losses: list[float]
    """On the other text, before and after. The rise is what the model forgot."""

    @property
    def loss(self) -> float:
        return self.losses[-1] if math.isfinite(self.losses[-1]) else math.inf


class Outcome(NamedTuple):
    steps: int
    epochs: float
    sweep: list[Trial]
    """The first seed at every rate."""
    repeats: list[Trial]
    """The further seeds."""

    @property
    def best(self) -> list[Trial]:
        """Every seed at the rate with the lowest mean loss. Once a rate has been repeated, only such rates count."""
        rates = sorted({trial.rate for trial in self.repeats or self.sweep})
        return min(([t for t in self.sweep + self.repeats if t.rate == rate] for rate in rates), key=_mean_loss)

    @property
    def loss(self) -> float:
        return _mean_loss(self.best)

    @property
    def seconds(self) -> float:
        return statistics.fmean(trial.seconds[-1] for trial in self.best)

    @property
    def bracketed(self) -> bool:
        """Whether both a lower and a higher rate were tried and did worse."""
        return min(t.rate for t in self.sweep) < self.best[0].rate < max(t.rate for t in self.sweep)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Every recipe gets `seconds` or `steps` on the same batches, from the same weights: random ones, or `base`."""

    shape: Shape
    execution: Execution
    data: Dataset
    seconds: float
    log: Callable[[str], None]
    base: HostWeights | None = None
    warmup_ratio: float | None = None
    steps: int | None = None
    other: Examples | None = None

    def run(
        self, recipes: Mapping[str, Recipe], rates: Sequence[float], seeds: int, finalists: int | None = None
    ) -> dict[str, Outcome]:
        """Each recipe's schedule is fitted to the steps that it can take, and its rate is searched from `rates`.

        The baselines and the `finalists` best sparse recipes (`None`: all) are then run with more seeds.
        """
        with ThreadPoolExecutor() as threads:  # Nothing is timed until all have compiled.
            steady = list(threads.map(self._steady, recipes.values()))
        trials, outcomes = {}, {}
        for (name, recipe), trainer in zip(recipes.items(), steady, strict=True):
            trainer, steps = self._fitted(recipe, trainer)
            trials[name] = functools.partial(self._trial, name, trainer, steps)
            sweep = _search(trials[name], rates if (own := recipe.own_rate) is None else (own, 2 * own))
            outcomes[name] = Outcome(steps, steps * self.shape.batch_size / len(self.data.train), sweep, [])
        sparse = [
            name for name, recipe in recipes.items() if recipe.sparsity.active_fraction < 1 or recipe.pruning.prunes
        ]
        beaten = set(sparse) - set(sorted(sparse, key=lambda name: outcomes[name].loss)[:finalists])
        for name, outcome in outcomes.items():
            if name not in beaten:
                _repeat(trials[name], outcome, seeds)
        return outcomes

    def pretrain(self, rate: float) -> HostWeights:
        """The weights after dense training."""
        dense = Recipe(Sparsity(1))
        trial, state = self._trial("pretraining", *self._fitted(dense, self._steady(dense)), rate, 0)
        if not math.isfinite(trial.loss):
            raise ValueError("pretraining diverged; give a lower `pretrain_rate`")
        return jax.tree.map(np.array, state.params)

    def _steady(self, recipe: Recipe) -> Trainer:
        """The compiled trainer of the recipe without its warm-up and anneal."""
        sparsity = dataclasses.replace(recipe.sparsity, warmup_steps=0, anneal_steps=0)
        trainer = dataclasses.replace(recipe, sparsity=sparsity).trainer(self.shape, self.execution)
        compile_steady(trainer, evaluation=True)
        return trainer

    def _fitted(self, recipe: Recipe, steady: Trainer) -> tuple[Trainer, int]:
        """The recipe's trainer, and the steps that fill the time."""
        sparsity = recipe.sparsity
        if recipe.pruning.prunes:  # Its schedule is compiled for one length.
            steps = self.steps or max(1, round(self.seconds / (time_step(steady).step_ms / 1e3)))
            trainer = recipe.trainer(self.shape, self.execution, steps=steps)
            trainer.compile(range(steps), evaluation=True)
            return trainer, steps
        warms = steady.plan is not None and (recipe.dense_share or sparsity.warmup_steps or sparsity.anneal_steps)
        if self.steps is not None:
            dense_steps = round(recipe.dense_share * self.steps)
            trainer = recipe.trainer(self.shape, self.execution, dense_steps) if warms else steady
            trainer.compile(range(self.steps))
            return trainer, self.steps
        sparse_seconds = time_step(steady).step_ms / 1e3
        if not warms:
            return steady, max(1, round(self.seconds / sparse_seconds))
        dense_seconds = time_step(recipe.trainer(self.shape, self.execution, 2**30)).step_ms / 1e3
        dense_steps = round(recipe.dense_share * self.seconds / dense_seconds) or sparsity.warmup_steps
        # A step of the anneal is taken to cost the mean of the two.
        left = self.seconds - dense_steps * dense_seconds - sparsity.anneal_steps * (dense_seconds - sparse_seconds) / 2
        if left <= 0:
            raise ValueError(f"a recipe's warm-up takes all of `seconds` {self.seconds}; give more, or shorten it")
        steps, trainer = (
            dense_steps + round(left / sparse_seconds),
            recipe.trainer(self.shape, self.execution, dense_steps),
        )
        trainer.compile(range(steps))
        return trainer, steps

    def _trial(self, name: str, trainer: Trainer, steps: int, rate: float, seed: int) -> tuple[Trial, TrainState]:
        assert self.data.validation is not None
        trainer.reschedule(rate, steps, warmup_ratio=self.warmup_ratio)
        source, state = ShuffledEpochs(self.data.train, trainer.batch_size, seed), trainer.init(seed, self.base)
        source(0)  # Shuffles, outside the clock.
        trial, spent = Trial(rate, seed, [], [], []), 0.0
        for stop in sorted({math.ceil(steps * point / POINTS) for point in range(POINTS + 1)}):
            start = time.perf_counter()
            state = advance(trainer, jax.block_until_ready(state), source, stop, lambda record: None) if stop else state
            spent += time.perf_counter() - start
            trial.seconds.append(spent)
            trial.losses.append(trainer.evaluate(state.weights, self.data.validation))
            if self.other is not None and stop in (0, steps):
                trial.other_losses.append(trainer.evaluate(state.weights, self.other))
        self.log(f"{name}, rate {rate:g}, seed {seed}: loss {trial.loss:.4f} after {steps:,} steps in {spent:.1f} s")
        return trial, state


def _search(run: Callable[[float, int], tuple[Trial, Any]], rates: Sequence[float]) -> list[Trial]:
    """Try `rates`. While the best of several is the lowest or the highest so far, go on by halving or doubling it."""
    sweep = [run(rate, 0)[0] for rate in sorted(set(rates))]
    for _ in range(MORE_RATES if len(sweep) > 1 else 0):
        best = min(sweep, key=lambda trial: trial.loss)
        if best is sweep[0]:
            sweep.insert(0, run(best.rate / 2, 0)[0])
        elif best is sweep[-1]:
            sweep.append(run(best.rate * 2, 0)[0])
        else:
            break
    return sweep


def _repeat(run: Callable[[float, int], tuple[Trial, Any]], outcome: Outcome, seeds: int) -> None:
    """Give the further seeds to the best rate, and to the next while its first seed beats the best mean.

    A rate at the edge of stability can win with one seed and break with another.
    """
    for first in sorted(outcome.sweep, key=lambda trial: trial.loss):
        if outcome.repeats and first.loss >= outcome.loss:
            break
        outcome.repeats.extend([run(first.rate, seed)[0] for seed in range(1, seeds)])


def _mean_loss(trials: Sequence[Trial]) -> float:
    return statistics.fmean(trial.loss for trial in trials)
