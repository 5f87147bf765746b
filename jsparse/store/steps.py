"""Which of a run's checkpoints is meant."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from jsparse.config.run import RunConfig
from jsparse.optim.schedules import warmup_cosine
from jsparse.store.checkpoints import Checkpoints
from jsparse.store.curve import LossCurve, format_loss
from jsparse.store.folder import METRICS, read_record
from jsparse.store.metrics_log import Row, read_rows

Log = Callable[[str], None]


class Choice(NamedTuple):
    """The step of a sound checkpoint."""

    step: int
    doubt: str | None = None
    """Why the step is not the run's result, if none was asked for. Such a checkpoint can be tried, but not exported."""


def choose_step(run: Path, step: int | Literal["best", "last"] | None, log: Log) -> Choice:
    """Without a `step`, a run that has ended stands for its best checkpoint, and any other for its newest."""
    checkpoints, rows = Checkpoints(run), read_rows(run)
    curve, saved = LossCurve(rows), checkpoints.steps()
    if not saved:
        raise ValueError(f"{run} has no checkpoint yet; let it train to its first `save_interval`")
    if step is None:
        return _default(run, rows, saved, log)
    if step == "last":
        chosen = checkpoints.newest(log) or 0
    else:
        chosen = _sound(run, _best(run, curve, saved, log) if step == "best" else int(step), saved)
    if curve.is_broken(chosen):
        advice = curve.advice(chosen, saved)
        log(f"the run had diverged by step {chosen}, so these weights are broken" + (f"; {advice}" if advice else ""))
    return Choice(chosen)


def _default(run: Path, rows: list[Row], saved: list[int], log: Log) -> Choice:
    curve, newest = LossCurve(rows), saved[-1]
    if curve.is_broken(max([newest, *(row["step"] for row in rows)])):
        if (good := curve.best_good(saved)) is None:
            raise ValueError(
                f"{run} has diverged, and all its checkpoints are broken; train again with a lower `learning_rate`, "
                "or load or export it as it is with `step` last"
            )
        return Choice(_sound(run, good, saved), "has diverged")
    ended = _has_ended(read_record(run).config, rows, newest)
    if not all(map(curve.covers, saved)) and (len(saved) > 1 or not ended):
        return Choice(Checkpoints(run).newest(log) or 0, f"has lost rows of {METRICS}, so its best step is not known")
    if not ended:
        return Choice(Checkpoints(run).newest(log) or 0, "has not finished")
    best = _sound(run, curve.best_of(saved) or newest, saved)
    if best != newest:
        loss = format_loss(curve.val_losses[best])
        log(f"step {best} of {newest} is taken, as its validation loss of {loss} is the lowest of the checkpoints")
    return Choice(best)


def _has_ended(config: RunConfig, rows: Sequence[Row], step: int) -> bool:
    """Whether the run would take no step after `step` if it were resumed."""
    rows = [row for row in rows if row["step"] <= step]
    length, patience = config.length, config.reporting.patience
    if patience is not None and LossCurve(rows).evaluations_since_best >= patience:
        return True
    if length.steps is not None:
        return step >= length.steps
    epochs = [row for row in rows if isinstance(row.get("epoch"), int) and row["epoch"] > 0]
    if epochs:
        return step >= length.count_steps(epochs[-1]["step"] // epochs[-1]["epoch"])
    if (length.epochs or 1) >= 1 or not rows or rows[-1]["step"] != step:
        return False
    # No row of a run under one epoch tells its length, but the learning rate shows where its schedule ends.
    optimizer, rate = config.optimizer, rows[-1].get("lr")
    schedule = warmup_cosine(
        peak=optimizer.learning_rate, steps=step, warmup_ratio=optimizer.warmup_ratio, min_ratio=optimizer.lr_min_ratio
    )
    return not isinstance(rate, float) or math.isclose(rate, schedule(step - 1), rel_tol=1e-4)


def _best(run: Path, curve: LossCurve, saved: list[int], log: Log) -> int:
    if (best := curve.best_of(saved)) is None:
        raise ValueError(f"no checkpoint of {run} has a validation loss; give as `step` one of {_listed(saved)}")
    if best != (lowest := curve.best_step):
        log(f"the validation loss was lowest at step {lowest}, which has no checkpoint, so step {best} is taken")
    return best


def _sound(run: Path, step: int, saved: list[int]) -> int:
    if step not in saved:
        raise ValueError(f"{run} has no checkpoint of `step` {step}; give one of {_listed(saved)}")
    if fault := Checkpoints(run).fault(step):
        raise ValueError(
            f"the checkpoint of step {step} in {run} is damaged ({fault}); "
            "copy it again, or load or export another `step`"
        )
    return step


def _listed(steps: list[int]) -> str:
    return ", ".join(map(str, steps))
