"""Which of a run's checkpoints is meant."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from jsparse.runs.checkpoints import Checkpoints
from jsparse.runs.curve import LossCurve
from jsparse.runs.metrics_log import read_rows


def choose_step(run: Path, step: int | Literal["best"] | None, log: Callable[[str], None]) -> int:
    """The step of a sound checkpoint: `step`, the one with the lowest validation loss, or for `None` the newest.

    `log` hears if the run had diverged by then, and for `None` also if another step is clearly better.
    """
    checkpoints, curve = Checkpoints(run), LossCurve(read_rows(run))
    newest, saved = checkpoints.newest(log) if step is None else None, checkpoints.steps()
    if not saved:
        raise ValueError(f"{run} has no checkpoint yet; let it train to its first `save_interval`")
    if (chosen := _best(run, curve, saved, log) if step == "best" else newest or step) not in saved:
        raise ValueError(f"{run} has no checkpoint of `step` {step}; give one of {_listed(saved)}")
    if step is not None and (fault := checkpoints.fault(chosen)):
        raise ValueError(f"the checkpoint of step {chosen} in {run} is damaged ({fault}); give another `step`")
    advice = curve.advice(chosen, saved)
    if curve.is_broken(chosen):
        log(f"the run had diverged by step {chosen}, so these weights are broken" + (f"; {advice}" if advice else ""))
    elif step is None and advice:
        log(f"the newest checkpoint is taken, of step {chosen}, but {advice}")
    return chosen


def _best(run: Path, curve: LossCurve, saved: list[int], log: Callable[[str], None]) -> int:
    if (best := curve.best_of(saved)) is None:
        raise ValueError(f"no checkpoint of {run} has a validation loss; give as `step` one of {_listed(saved)}")
    if best != (lowest := curve.best_step):
        log(f"the validation loss was lowest at step {lowest}, which has no checkpoint, so step {best} is taken")
    return best


def _listed(steps: list[int]) -> str:
    return ", ".join(map(str, steps))
