"""The settings, batches and reference of a run that trains by DPO, KTO or the user's own loss."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from jsparse.config.data import PREFERENCES
from jsparse.config.recipes import DEFAULT_BETA, PREFERENCE_RATE
from jsparse.config.run import RunConfig
from jsparse.config.settings import Settings, updated
from jsparse.data.batches import ALL_ROWS, BatchSource, count_batches, in_order
from jsparse.data.dataset import Dataset
from jsparse.runs.settings import Request, check_learning_rate
from jsparse.store.folder import RunRecord
from jsparse.store.reference import Reference, read_reference, write_reference
from jsparse.tasks.language import LanguageTask
from jsparse.tasks.preference import PreferenceTask
from jsparse.training.reference import rounding_of, score_reference
from jsparse.training.trainer import Trainer

if TYPE_CHECKING:
    from jsparse.runs.loop import Loop

_RESUMING_WITH = {
    "plain": ("no 8-bit weights", "`resting_precision` bf16 and `precision` bf16"),
    "fp8": ("weights in fp8", "`resting_precision` fp8 and `precision` fp8"),
    "int8": ("weights in int8", "`resting_precision` auto and `precision` int8"),
}
"""For each format of a reference's weights, its description and the settings that give it again."""


def with_objective(request: Request, saved: RunRecord | None, data: Dataset) -> RunConfig:
    """Return the request's settings with what the objective of `data` decides, or refuse those that do not fit it."""
    config, objective = request.config, data.objective
    if saved is not None:
        _check_resume(request, saved, data)
        return updated(config, {"objective": saved.config.dataset.objective})
    if objective not in PREFERENCES:
        check_learning_rate(config, request.given)
        if config.preference.beta is not None:
            raise ValueError("`beta` has no effect without pairs of answers or `objective` kto; leave it out")
    if objective == "sft":
        return config
    instead = "leave out `loss`" if objective == "custom" else "train on the chosen answers with `objective` sft"
    if config.pruning.prunes:
        raise ValueError(f"`objective` {objective} does not train sparse weights; {instead}")
    if config.init.init_from is None:
        raise ValueError(f"`objective` {objective} needs a trained model to begin from; use tune, or {instead}")
    if config.init.rehearsal and "rehearsal" in request.given:
        raise ValueError(f"`rehearsal` has no effect with `objective` {objective}; leave it out")
    changes: Settings = {"objective": objective, "rehearsal": 0.0}
    if objective in PREFERENCES:
        changes["beta"] = config.preference.beta or DEFAULT_BETA
        if _has_supervised_learning_rate(request):
            changes["learning_rate"] = float(f"{PREFERENCE_RATE * config.optimizer.learning_rate:.2g}")
    return updated(config, changes)


def _check_resume(request: Request, saved: RunRecord, data: Dataset) -> None:
    if data.objective != saved.objective:
        raise ValueError(
            f"cannot resume {request.out} with `objective` {data.objective}, as it has trained by {saved.objective}"
        )
    has_changed = request.config.dataset.allow_changed_data and data.fingerprint != saved.data_fingerprint
    if has_changed and data.objective in PREFERENCES:
        raise ValueError(
            f"cannot resume {request.out} on other data, as it knows its reference only for the data that it "
            f"began with; give that, or start a new run with `init_from` {request.out}"
        )


def _has_supervised_learning_rate(request: Request) -> bool:
    """Tell whether the learning rate is a recipe's, or one that `train` has taken over from a supervised run."""
    earlier = None if request.source is None else request.source.record
    is_lowered = request.verb == "train" and earlier is not None and earlier.objective in PREFERENCES
    return "learning_rate" not in request.given and not is_lowered


class TaskBatches:
    """A `BatchSource` with the batches of `records` in the form that the task takes."""

    def __init__(self, task: LanguageTask, records: BatchSource) -> None:
        self._task, self.records = task, records

    def __call__(self, step: int, rows: slice = ALL_ROWS) -> Any:
        return self._task.completed(self.records(step, rows))


def find_reference(loop: "Loop", show: Callable[..., None]) -> None:
    """Give a preference task its reference: that of the loop's first state, or the one that the run has stored."""
    job, trainer, task = loop.job, loop.trainer, loop.job.task
    if not isinstance(task, PreferenceTask) or loop.finished:
        return
    if loop.start:
        stored = read_reference(loop.out, job.record.data_fingerprint)
        if stored.weight_format != _weight_format(trainer):
            had, advice = _RESUMING_WITH[stored.weight_format]
            raise ValueError(
                f"cannot resume {loop.out} in this precision, as its reference had {had}, and the rounding would "
                f"show as a margin; give {advice}"
            )
        task.reference = stored.log_probs
        return
    assert isinstance(job.source, TaskBatches)
    steps = trainer.steps if job.sources else min(trainer.steps, job.steps_per_epoch)
    total = steps + (0 if job.validation is None else count_batches(job.validation, trainer.batch_size))

    def shown(batches: Iterator[Any], first: int) -> Iterator[Any]:
        for done, batch in enumerate(batches, first):
            show("Scoring the reference", completed=done, total=total)
            yield batch

    loop.log("Scoring the answers with the model as it is, which is the reference")
    weights = loop.state.weights
    score_reference(trainer, weights, shown(map(job.source.records, range(steps)), 0), evaluated=False)
    if job.validation is not None:
        score_reference(trainer, weights, shown(in_order(job.validation, trainer.batch_size), steps), evaluated=True)


def keep_reference(loop: "Loop") -> None:
    """Store the reference of a new preference run in its folder."""
    job = loop.job
    if isinstance(job.task, PreferenceTask):
        model = None if job.continued is None else job.continued.as_itself()
        dtype, quantized = rounding_of(loop.trainer)
        is_int8 = _weight_format(loop.trainer) == "int8"
        reference = Reference(job.task.reference, job.record.data_fingerprint, dtype, quantized, model, is_int8)
        write_reference(loop.out, reference)


def _weight_format(trainer: Trainer) -> str:
    held = trainer.layers.format
    if not held.quantized:
        return "plain"
    return "int8" if held.precision == "int8" else "fp8"
