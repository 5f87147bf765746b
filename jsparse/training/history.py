"""What a run remembers of its steps, for its log and its plots."""

import math
from typing import Any

import numpy as np

from jsparse.training.loop import StepRecord

_MAX_SPANS = 500


def metrics_row(record: StepRecord) -> dict[str, Any]:
    """A line of `metrics.jsonl`. JSON has no NaN, so a number that is not finite is null."""
    row = {name: getattr(record, name) for name in ("step", "loss", "lr", "active_fraction", "grad_norm")}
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
        """`[spans, chunks]`, from 0 to 1."""
        return self.counts / self.lengths[:, None]
