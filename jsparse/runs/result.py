"""What the verbs give back."""

import dataclasses
import os
from pathlib import Path
from typing import Any, NamedTuple

from jsparse.store.metrics import LossCurve


@dataclasses.dataclass(frozen=True)
class Run:
    """A run that has ended. It stands for its folder, so `jsparse.load(run)` opens it."""

    path: Path
    metrics: list[dict[str, Any]] = dataclasses.field(repr=False)
    """The rows of `metrics.jsonl`, those from before a resume included."""

    @property
    def best_step(self) -> int | None:
        """The step with the lowest validation loss, or `None` if none was measured."""
        return LossCurve(self.metrics).best_step

    def __fspath__(self) -> str:
        return os.fspath(self.path)


@dataclasses.dataclass(frozen=True)
class PrunedRun(Run):
    """What `prune` gives back. The losses are on the validation data, and `None` where they were not measured."""

    loss_before: float | None
    loss_pruned: float | None
    loss_recovered: float | None
    """This is the loss at the best checkpoint, which the run stands for."""
    bytes_before: int
    bytes_after: int
    """Both sizes are those of the model in training, with float32 weights and the sparsity patterns."""


class Interrupted(KeyboardInterrupt):
    """SIGINT or SIGTERM stopped a run. `step` is the one that was saved, or `None` after a second Ctrl-C."""

    def __init__(self, signal: int, step: int | None) -> None:
        super().__init__("stopped without a save" if step is None else f"stopped and saved after step {step:,}")
        self.signal, self.step = signal, step


class Plan(NamedTuple):
    """What `plan` found. Sizes are bytes."""

    fits: bool
    card: int
    """The memory for each card, which is an estimate."""
    host: int
    """The host memory for each process, while it saves."""
    sent: int
    """What each card sends in a step."""
    checkpoint: int
