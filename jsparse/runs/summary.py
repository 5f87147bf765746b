"""What a run says of its settings before it starts, and of its losses later."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jsparse.config.run import RunConfig
from jsparse.store.metrics import LossCurve, format_loss
from jsparse.training.methods.base import Method
from jsparse.training.methods.chunks import warm_up_note

LOWER_RATE = "start a new run with a lower `learning_rate` or a higher `warmup_ratio`"
LOSSES = {"val_loss": "validation loss", "other_loss": "loss on other text"}
"""What an evaluation measures: the names in `metrics.jsonl`, and in words."""


def notes(config: RunConfig, method: Method, steps: int) -> Iterator[str]:
    """On settings that were likely meant otherwise."""
    if note := warm_up_note(config.sparsity, steps):
        yield note
    yield from method.notes(steps)


def before_and_after(rows: Sequence[Mapping[str, Any]], step: int) -> Iterator[str]:
    """Each loss that was measured both before the first step and after `step`."""
    by_step = {row["step"]: row for row in rows}
    for name, words in LOSSES.items():
        before, after = (by_step.get(at, {}).get(name) for at in (0, step))
        if before is not None and after is not None:
            meaning = "; a rise is what the model forgot" if name == "other_loss" else ""
            yield f"The {words} went from {format_loss(before)} to {format_loss(after)} at step {step:,}{meaning}"


def diverging(curve: LossCurve) -> str:
    best = "" if (step := curve.best_step) is None or curve.is_broken(step) else f"; the best step so far is {step}"
    how = f"far above the {format_loss(curve.first)} that it began with" if curve.finite else "not finite"
    return f"warning: the run is diverging: since step {curve.bad_from} its loss is {how}{best}; {LOWER_RATE}"


def ending(curve: LossCurve, step: int, steps: int, best: int) -> Iterator[str]:
    """For a run of `steps` that has ended after `step`, and whose best checkpoint is that of `best`."""
    if step < steps:
        yield (
            f"Stopped early after step {step:,}, as {curve.evaluations_since_best} evaluations in a row were no "
            "better; `resume` with a higher `patience` goes on"
        )
    if curve.best_step and curve.untrained is not None and curve.val_losses[curve.best_step] > curve.untrained:
        yield f"warning: the validation loss was lower before the first step than ever after; {LOWER_RATE}"
    if best != step:
        loss = format_loss(curve.val_losses[best])
        yield f"The run stands for step {best:,}, with the lowest validation loss, {loss}; `step` last is the newest"
