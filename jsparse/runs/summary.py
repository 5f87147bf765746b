"""What a run says of its settings before it starts, and of its losses later."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from jsparse.store.metrics import LossCurve, Row, format_loss, format_share

if TYPE_CHECKING:
    from jsparse.runs.jobs import Job
    from jsparse.training.trainer import Trainer

LOWER_LEARNING_RATE = "start a new run with a lower `learning_rate` or a higher `warmup_ratio`"
MEASUREMENTS = {
    "val_loss": "validation loss",
    "val_token_accuracy": "token accuracy",
    "val_ranking_accuracy": "ranking accuracy",
    "val_margin": "margin",
    "val_chosen_log_prob": "chosen log-probability",
    "val_rejected_log_prob": "rejected log-probability",
    "val_kl": "KL estimate",
    "val_exact_match": "exact match",
    "other_loss": "loss on other text",
}
"""The words for the fields of `metrics.jsonl` that an evaluation measures."""


def measurement_name(name: str) -> str:
    source = name.removeprefix("val_loss_")
    return f"validation loss of source {source}" if source.isdecimal() else MEASUREMENTS.get(name, name)


def in_order(names: Iterable[str]) -> list[str]:
    """Sort the names of measurements as they are shown. A source's loss follows the validation loss."""
    places = {name: place for place, name in enumerate(MEASUREMENTS)}
    return sorted(names, key=lambda name: (places.get(name.rstrip("_0123456789"), len(places)), len(name), name))


def format_measurement(name: str, value: float) -> str:
    return format_share(value) if name.endswith(("_accuracy", "_match")) else format_loss(value)


def headline(job: "Job", trainer: "Trainer") -> str:
    """Return one line on the model, what trains, the batches and the devices."""
    mesh = " x ".join(map(str, trainer.mesh.shape.values()))
    fp8 = ", matmuls in fp8" if trainer.layers.format.fp8_matmul else ""
    return (
        f"{job.parameters:,} parameters, {trainer.method.describe()}{fp8}; "
        f"{trainer.steps:,} steps of {job.batches}; {mesh} {trainer.device_kind}"
    )


def ending(rows: Sequence[Row], steps: int, last: int, best: int) -> Iterator[str]:
    """Yield the closing lines of a run of `steps` that ended at step `last` and stands for step `best`."""
    by_step = {row["step"]: row for row in rows}
    for name, words in MEASUREMENTS.items():
        before, after = (by_step.get(step, {}).get(name) for step in (0, best))
        if before is not None and after is not None:
            meaning = "; a rise is what the model forgot" if name == "other_loss" else ""
            change = f"from {format_measurement(name, before)} to {format_measurement(name, after)}"
            yield f"The {words} went {change} at step {best:,}{meaning}"
    curve = LossCurve(rows)
    if last < steps:
        yield (
            f"Stopped early after step {last:,}, as {curve.evaluations_since_best} evaluations in a row were no "
            "better; `resume` with a higher `patience` goes on"
        )
    if curve.best_step and curve.untrained is not None and curve.val_losses[curve.best_step] > curve.untrained:
        yield f"warning: the validation loss was lower before the first step than ever after; {LOWER_LEARNING_RATE}"
    if best != last:
        loss = format_loss(curve.val_losses[best])
        yield f"The run stands for step {best:,}, with the lowest validation loss, {loss}; `step` last is the newest"
