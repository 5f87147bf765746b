"""What a run remembers of its steps, for its log and its plots."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jsparse.training.loop import StepRecord

_MAX_SPANS = 500


def first_row(**losses: float) -> dict[str, Any]:
    """Return the row for the losses before the first step."""
    return metrics_row(StepRecord(0, math.nan, 0, math.nan, math.nan, False, np.zeros(0), math.nan), **losses)


def metrics_row(record: StepRecord, **more: float) -> dict[str, Any]:
    """Return a row of `metrics.jsonl`, with the task's own metrics. A number that is not finite is null in JSON."""
    row = {name: getattr(record, name) for name in ("step", "loss", "lr", "active_fraction", "grad_norm")}
    row |= (record.metrics or {}) | more
    return {name: value if math.isfinite(value) else None for name, value in row.items()}


class Activity:
    """How often each chunk was active in each of a bounded number of equal spans of the run."""

    def __init__(self, steps: int, n_chunks: int) -> None:
        self.span = -(-steps // _MAX_SPANS)
        self.lengths = np.diff(np.append(np.arange(0, steps, self.span), steps))
        self.counts = np.zeros((len(self.lengths), n_chunks), np.int32)

    def add(self, record: StepRecord) -> None:
        self.counts[(record.step - 1) // self.span] += record.active

    @property
    def shares(self) -> np.ndarray:
        """The share of each span's steps in which each chunk was active, as `[spans, chunks]`."""
        return self.counts / self.lengths[:, None]


class Speed:
    """Tokens a second between readings. The steps of one call are reported together, so only whole calls count."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock, self.tokens_per_second = clock, 0.0
        self.tokens_in_call = self.tokens_since_reading = 0
        self.last_reading = self.last_call_ended = clock()

    def expect(self, calls: Iterable[range]) -> None:
        """Take note of the calls whose steps `add` is about to get."""
        self.ends_call = (index == call[-1] for call in calls for index in call)

    def add(self, record: StepRecord) -> None:
        self.tokens_in_call += record.tokens
        if next(self.ends_call):
            self.tokens_since_reading += self.tokens_in_call
            self.tokens_in_call, self.last_call_ended = 0, self.clock()

    def reading(self) -> float:
        if self.last_call_ended > self.last_reading:
            self.tokens_per_second = self.tokens_since_reading / (self.last_call_ended - self.last_reading)
            self.tokens_since_reading, self.last_reading = 0, self.last_call_ended
        return round(self.tokens_per_second, 1)


class History:
    """Sums over the steps so far. A checkpoint holds them beside the training state."""

    def __init__(self, steps: int, steps_per_epoch: int, n_chunks: int) -> None:
        self.steps_per_epoch, self.activity = steps_per_epoch, Activity(steps, n_chunks)
        self.epoch = np.zeros(2)
        """The loss summed over this epoch's targets, and their number."""
        self.skipped = np.zeros(2, np.int64)
        """The number of skipped steps in a row up to the latest, and their number in all."""

    def add(self, record: StepRecord) -> None:
        self.activity.add(record)
        if (record.step - 1) % self.steps_per_epoch == 0:
            self.epoch[:] = 0
        if record.skipped:
            self.skipped += 1
        elif record.targets:
            self.skipped[0] = 0
            self.epoch += record.loss * record.targets, record.targets

    @property
    def epoch_loss(self) -> float:
        """The mean loss over this epoch's targets so far, without those of skipped steps."""
        return float(self.epoch[0] / self.epoch[1]) if self.epoch[1] else math.nan

    @property
    def skipped_in_a_row(self) -> int:
        return int(self.skipped[0])

    @property
    def skipped_in_all(self) -> int:
        return int(self.skipped[1])

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: array.copy() for name, array in self._arrays.items()}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in self._arrays.items():
            array[...] = arrays[name]

    @property
    def _arrays(self) -> dict[str, np.ndarray]:
        return {"history.activity": self.activity.counts, "history.epoch": self.epoch, "history.skipped": self.skipped}
