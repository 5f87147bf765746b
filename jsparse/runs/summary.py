"""What a run says of its settings before it starts, and of its losses later."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from jsparse.store.measurements import format_measurement, measurement_name, measurements_among
from jsparse.store.metrics import LossCurve, Row, format_loss

if TYPE_CHECKING:
    from jsparse.runs.jobs import Job
    from jsparse.training.trainer import Trainer

LOWER_LEARNING_RATE = "start a new run with a lower `learning_rate` or a higher `warmup_ratio`"


def headline(job: "Job", trainer: "Trainer") -> str:
    """Return one line on the model, what trains, the batches and the devices."""
    mesh = " x ".join(map(str, trainer.mesh.shape.values()))
    precision = trainer.layers.format.precision
    matmuls = "" if precision == "bf16" else f", matmuls in {precision}"
    return (
        f"{job.parameters:,} parameters, {trainer.method.describe()}{matmuls}; "
        f"{trainer.steps:,} steps of {job.batches}; {mesh} {trainer.device_kind}"
    )


def ending(rows: Sequence[Row], steps: int, last: int, best: int) -> Iterator[str]:
    """Yield the closing lines of a run of `steps` that ended at step `last` and stands for step `best`."""
    by_step = {row["step"]: row for row in rows}
    for name in measurements_among(by_step.get(best, {})):
        before, after = (by_step.get(step, {}).get(name) for step in (0, best))
        if before is not None and after is not None:
            meaning = "; a rise is what the model forgot" if name == "other_loss" else ""
            change = f"from {format_measurement(name, before)} to {format_measurement(name, after)}"
            yield f"The {measurement_name(name)} went {change} at step {best:,}{meaning}"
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
