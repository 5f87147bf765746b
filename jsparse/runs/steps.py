"""Which of a run's checkpoints is meant."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from jsparse.runs.checkpoints import Checkpoints
from jsparse.runs.metrics_log import read_rows


def choose_step(run: Path, step: int | Literal["best"] | None, log: Callable[[str], None]) -> int:
    """The step of a sound checkpoint: `step`, the one with the lowest validation loss, or for `None` the newest."""
    checkpoints = Checkpoints(run)
    if step is None and (newest := checkpoints.newest(log)) is not None:
        return newest
    if step is None or not (saved := checkpoints.steps()):
        raise ValueError(f"{run} has no checkpoint yet; let it train to its first `save_interval`")
    if (chosen := _best(run, saved, log) if step == "best" else step) not in saved:
        raise ValueError(f"{run} has no checkpoint of `step` {step}; give one of {_listed(saved)}")
    if fault := checkpoints._fault(chosen):
        raise ValueError(f"the checkpoint of step {chosen} in {run} is damaged ({fault}); give another `step`")
    return chosen


def _best(run: Path, saved: list[int], log: Callable[[str], None]) -> int:
    losses = {row["step"]: row["val_loss"] for row in read_rows(run) if row.get("val_loss") is not None}
    ranked = sorted(losses, key=losses.__getitem__)
    if (best := next((step for step in ranked if step in saved), None)) is None:
        raise ValueError(f"no checkpoint of {run} has a validation loss; give as `step` one of {_listed(saved)}")
    if best != ranked[0]:
        log(f"the validation loss was lowest at step {ranked[0]}, which has no checkpoint, so step {best} is taken")
    return best


def _listed(steps: list[int]) -> str:
    return ", ".join(map(str, steps))
