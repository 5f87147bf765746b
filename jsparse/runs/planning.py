"""The settings that a run chooses itself, from its devices and its length."""

import functools
from collections.abc import Callable, Iterator

from jsparse.config.recipes import TUNE_FRACTIONS
from jsparse.config.run import RunConfig
from jsparse.config.settings import flatten, updated
from jsparse.parallel import hosts
from jsparse.parallel.mesh import AnyMesh
from jsparse.runs.jobs import Job
from jsparse.runs.retention import tuning_interval
from jsparse.runs.saver import checkpoint_bytes
from jsparse.runs.settings import Request
from jsparse.runs.weights import Log
from jsparse.tasks.task import Task
from jsparse.training.memory import activation_bytes, activation_savers, fits_with_margin, spelt_savers
from jsparse.training.trainer import Trainer

_DIVIDED, _ONE_BYTE = {"shard_weights": True}, {"resting_precision": "fp8"}

Build = Callable[[RunConfig], Trainer]


def planned(job: Job, request: Request, log: Log) -> tuple[RunConfig, Trainer]:
    """The settings with the run's own choices, so that they are stored, and their trainer."""
    if job.record.config.reporting.patience and job.validation is None:
        raise ValueError("`patience` watches the validation loss, and this run has none; give `val_data`")
    build = functools.partial(make_trainer, job.task, job.steps_per_epoch, request, None)
    config, trainer = fit_to_devices(job.record.config, build, request, log)
    if config.sparsity.method == "window":
        config = updated(config, {"reselect_interval": trainer.method.interval})
    if request.choose_intervals and job.validation is not None:
        tokens = trainer.batch_size * job.task.tokens_in_row
        every = tuning_interval(trainer.steps, job.steps_per_epoch, job.val_batches, tokens, checkpoint_bytes(trainer))
        config = updated(config, dict.fromkeys(request.choose_intervals, every))
    return config, trainer


def fit_to_devices(given: RunConfig, build: Build, request: Request, log: Log) -> tuple[RunConfig, Trainer]:
    """Accumulation and rematerialisation come first, as they do not change what is learnt."""
    for config, trainer in _candidates(given, build, request):
        if not (request.choose_fraction or request.choose_savers or request.choose_sharding):
            return config, trainer
        ways = [{}, *activation_savers(trainer, request.choose_savers)]
        if (savers := next((w for w in ways if all(hosts.gather(fits_with_margin(trainer, w)))), None)) is not None:
            reason = f"the largest up to {TUNE_FRACTIONS[0]:g} that fits the devices"
            break
    else:
        savers = min(ways, key=lambda way: activation_bytes(trainer, way))
        reason = "the smallest that is tried, as none leaves the devices room to spare"
    if request.choose_fraction:
        log(f"`active_fraction` is {config.sparsity.active_fraction:g}, {reason}")
    before, now = flatten(given.execution), flatten(config.execution)
    if taken := {name: value for name, value in now.items() if value != before[name]} | savers:
        log(f"The run takes {spelt_savers(taken)} to fit the devices")
    if savers:
        trainer = build(config := updated(config, savers))
    return config, trainer


def _candidates(config: RunConfig, build: Build, request: Request) -> Iterator[tuple[RunConfig, Trainer]]:
    """From the most state to the least. Weights are divided, and then rest in one byte, before the window narrows."""
    for fraction in TUNE_FRACTIONS if request.choose_fraction else [config.sparsity.active_fraction]:
        config = updated(config, {"active_fraction": fraction})
        yield config, (trainer := build(config))
        if request.choose_sharding and trainer.may_divide:
            config = updated(config, _DIVIDED)
            yield config, (trainer := build(config))
        free = request.choose_fraction or request.choose_savers
        if free and config.execution.resting_precision == "auto" and trainer.may_narrow:
            config = updated(config, _ONE_BYTE)
            yield config, build(config)


def make_trainer(
    task: Task, steps_per_epoch: int, request: Request, mesh: AnyMesh | None, config: RunConfig
) -> Trainer:
    return Trainer(
        task,
        config.sparsity,
        config.optimizer,
        config.execution,
        batch_size=config.length.batch_size,
        steps=config.length.count_steps(steps_per_epoch),
        mesh=mesh,
        rule=request.objects.get("optimizer"),
        policy=request.objects.get("policy"),
        quick_start=True,
    )
