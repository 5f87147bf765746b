"""What a run does otherwise under an objective that is not sft: its settings, its task and its reference."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from jsparse.config.data import PREFERENCES
from jsparse.config.recipes import DEFAULT_BETA, PREFERENCE_RATE
from jsparse.config.run import RunConfig
from jsparse.config.settings import Settings, updated
from jsparse.data.batches import ALL_ROWS, BatchSource, count_batches, in_order
from jsparse.data.dataset import Dataset
from jsparse.runs.settings import Request
from jsparse.store.folder import RunRecord
from jsparse.store.reference import Reference, read_reference, write_reference
from jsparse.tasks.language import LanguageTask
from jsparse.tasks.own_loss import OwnLossTask
from jsparse.tasks.preference import PREFERENCE_TASKS, PreferenceTask
from jsparse.tasks.pruned import language_task
from jsparse.training.reference import rounding_of, score_reference

if TYPE_CHECKING:
    from jsparse.runs.loop import Loop


def with_objective(request: Request, saved: RunRecord | None, data: Dataset) -> RunConfig:
    """Return the request's settings with what the objective of `data` decides, or refuse those that do not fit it."""
    config, objective = request.config, data.objective
    if saved is not None:
        before = saved.config.dataset.objective.replace("auto", "sft")
        if objective != before:
            raise ValueError(f"cannot resume {request.out} with `objective` {objective}, as it has trained by {before}")
        if (
            objective in PREFERENCES
            and config.dataset.allow_changed_data
            and data.fingerprint != saved.data_fingerprint
        ):
            raise ValueError(
                f"cannot resume {request.out} on other data, as it knows its reference only for the data that it "
                f"began with; give that, or start a new run with `init_from` {request.out}"
            )
        return updated(config, {"objective": saved.config.dataset.objective})
    if config.preference.beta is not None and objective not in PREFERENCES:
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
        if request.verb == "tune" and "learning_rate" not in request.given:
            changes["learning_rate"] = float(f"{PREFERENCE_RATE * config.optimizer.learning_rate:.2g}")
    return updated(config, changes)


def task_for(request: Request, config: RunConfig, data: Dataset, *rows: Any, **options: Any) -> LanguageTask:
    """`rows` and `options` are the arguments of `LanguageTask`."""
    if data.samples is None:
        return language_task(config.pruning, *rows, **options)
    if data.objective == "custom":
        return OwnLossTask(data.samples, request.objects["loss"], *rows, **options)
    return PREFERENCE_TASKS[data.objective](data.samples, config.preference.beta or DEFAULT_BETA, *rows, **options)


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
        in_int8 = trainer.layers.format.precision == "int8"
        if (stored.quantized, stored.int8) != (trainer.layers.format.quantized, in_int8):
            had, advice = ("", "fp8") if stored.quantized else ("no ", "bf16 and `precision` bf16")
            advice = "auto and `precision` int8" if stored.int8 else advice
            advice = "fp8 and `precision` fp8" if stored.quantized and in_int8 else advice
            raise ValueError(
                f"cannot resume {loop.out} in this precision, as its reference had {had}8-bit weights, and the "
                f"rounding would show as a margin; give `resting_precision` {advice}"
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
        in_int8 = loop.trainer.layers.format.precision == "int8"
        reference = Reference(
            job.task.reference, job.record.data_fingerprint, *rounding_of(loop.trainer), model, in_int8
        )
        write_reference(loop.out, reference)
