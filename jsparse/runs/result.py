"""What `train` gives back."""

import dataclasses
import os
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class Run:
    """A run that has taken all its steps. It stands for its folder, so `jsparse.load(run)` opens it."""

    path: Path
    metrics: list[dict[str, Any]] = dataclasses.field(repr=False)
    """The rows of `metrics.jsonl`, those from before a resume included."""

    @property
    def best_step(self) -> int | None:
        """The step with the lowest validation loss, or `None` if none was measured."""
        scored = [
            (row["val_loss"], row["step"]) for row in self.metrics if row["step"] and row.get("val_loss") is not None
        ]
        return min(scored)[1] if scored else None

    def __fspath__(self) -> str:
        return os.fspath(self.path)


class Interrupted(KeyboardInterrupt):
    """SIGINT or SIGTERM stopped a run. `step` is the one that was saved, or `None` after a second Ctrl-C."""

    def __init__(self, signal: int, step: int | None) -> None:
        super().__init__("stopped without a save" if step is None else f"stopped and saved after step {step:,}")
        self.signal, self.step = signal, step
