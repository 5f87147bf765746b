"""The training loop."""

import collections
import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jsparse.data.batches import BatchSource, prefetch
from jsparse.training.state import TrainState
from jsparse.training.step import Metrics
from jsparse.training.trainer import Trainer

_CALLS_IN_FLIGHT = 3


class StepRecord(NamedTuple):
    """One step's metrics on the host. `step` counts from 1: it is the number of steps done."""

    step: int
    loss: float
    """It is NaN for a batch without targets."""
    targets: int
    grad_norm: float
    lr: float
    skipped: bool
    active: np.ndarray
    """bool `[chunks]`; empty where there are none."""
    active_fraction: float
    """The share of the linear layers that trained."""
    metrics: dict[str, float] | None = None
    """The task's own metrics, as means over the targets."""

    @property
    def tokens(self) -> int:
        """The tokens that carried a loss. They are the targets, unless those are whole answers or pairs."""
        return round(self.targets * (self.metrics or {}).get("answer_tokens", 1))


def advance(
    trainer: Trainer,
    state: TrainState,
    source: BatchSource,
    stop: int,
    on_step: Callable[[StepRecord], None],
    interrupted: Callable[[int], bool] = lambda step: False,
) -> TrainState:
    """Train until `stop` steps are done, or until `interrupted(steps done)`. It returns when the device has finished.

    `on_step` hears of each step a few steps late, so that the device never waits for the host.
    """
    calls = trainer.calls(int(state.step), stop)
    in_flight: collections.deque[tuple[range, Metrics]] = collections.deque()

    def report() -> None:
        indices, stacked = in_flight.popleft()
        stacked = jax.device_get(stacked)
        for place, index in enumerate(indices):
            on_step(_record(trainer, index + 1, jax.tree.map(operator.itemgetter(place), stacked)))

    loaded = prefetch(part for indices in calls for part in _of_one_shape(source, indices, trainer.rows))
    with contextlib.closing(loaded):
        for indices, batches in loaded:
            state, metrics = trainer.take_steps(state, trainer.stack(batches), indices)
            in_flight.append((indices, jax.copy_to_host_async(metrics)))
            if len(in_flight) > _CALLS_IN_FLIGHT:
                report()
            if interrupted(indices.stop):
                break
    while in_flight:
        report()
    return jax.block_until_ready(state)


def _record(trainer: Trainer, step: int, metrics: Any) -> StepRecord:
    return StepRecord(
        step=step,
        loss=float(metrics.loss) if metrics.targets else math.nan,
        targets=int(metrics.targets),
        grad_norm=float(metrics.grad_norm),
        lr=float(metrics.lr),
        skipped=bool(metrics.skipped),
        active=metrics.active,
        active_fraction=trainer.method.share(metrics.active),
        metrics=trainer.task.reported({name: float(value) for name, value in metrics.task.items()}),
    )


def _of_one_shape(source: BatchSource, indices: range, rows: slice) -> Iterator[tuple[range, list[Any]]]:
    """Yield the steps of a call with their batches, cut wherever the rows change their length."""
    first = indices.start
    batches = (source(index, rows) for index in indices)
    for _, group in itertools.groupby(batches, lambda batch: list(map(np.shape, jax.tree.leaves(batch)))):
        alike = list(group)
        yield range(first, first + len(alike)), alike
        first += len(alike)
