"""The settings that a run chooses itself, from its devices and its length."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from jsparse.config.recipes import window_fractions
from jsparse.config.run import RunConfig
from jsparse.config.settings import flatten, updated
from jsparse.parallel import hosts
from jsparse.parallel.mesh import AnyMesh
from jsparse.printable import Log
from jsparse.runs.jobs import Job
from jsparse.runs.precision_check import measure, needs_check, safer_settings
from jsparse.runs.progress import waiting
from jsparse.runs.settings import Request
from jsparse.store.retention import tuning_interval
from jsparse.store.saver import checkpoint_bytes
from jsparse.tasks.task import Task
from jsparse.training.memory import activation_bytes, check_memory, fits_with_margin, format_settings, memory_options
from jsparse.training.rounding_error import RoundingError
from jsparse.training.trainer import Trainer

_DIVIDED, _ONE_BYTE = {"shard_weights": True}, {"resting_precision": "fp8"}

Build = Callable[[RunConfig], Trainer]


def planned(job: Job, request: Request, log: Log, *, quiet: bool = True) -> tuple[RunConfig, Trainer]:
    """The settings with the run's own choices, so that they are stored, and their trainer."""
    given = job.record.config
    if given.reporting.patience and job.validation is None:
        raise ValueError("`patience` watches the validation loss, and this run has none; give `val_data`")
    build = functools.partial(make_trainer, job.task, job.steps_per_epoch, request, None)
    width = given.model.n_embd if job.tokenizer else None
    fractions = window_fractions(width, given.length.count_steps(job.steps_per_epoch))
    config, trainer = fit_to_devices(given, build, request, fractions, log)
    if job.source_weights is not None and needs_check(trainer, given.execution):
        with waiting("Tracing, and checking the precision", quiet=quiet):
            error = _error_while_tracing(job, request, config, trainer)
        if safer := safer_settings(error, given.execution, log):
            config, trainer = fit_to_devices(updated(given, safer), build, request, fractions, log)
    if config.execution.precision == "auto" and not trainer.layers.format.fp8_matmul:
        config = updated(config, {"precision": "bf16"})  # Else a resume on another card could take 8 bits unchecked.
    if config.sparsity.method == "window":
        config = updated(config, {"reselect_interval": trainer.method.interval})
    if request.choose_intervals and job.validation is not None:
        tokens = trainer.batch_size * job.task.tokens_in_row
        every = tuning_interval(trainer.steps, job.steps_per_epoch, job.val_batches, tokens, checkpoint_bytes(trainer))
        config = updated(config, dict.fromkeys(request.choose_intervals, every))
    return config, trainer


def _error_while_tracing(job: Job, request: Request, config: RunConfig, trainer: Trainer) -> RoundingError:
    """The check rarely fails, so the step is compiled meanwhile. All processes get the first one's result."""
    assert job.source_weights is not None and request.source is not None
    check_memory(trainer)
    weights = job.source_weights()
    with ThreadPoolExecutor(1, "jsparse-check") as thread:
        takes_part = hosts.is_first() or request.source.may_read_a_checkpoint
        check = thread.submit(measure, config, trainer, weights, job.source) if takes_part else None
        trainer.begin_compiling(trainer.first_steps(0), evaluation=job.evaluates)
    sizes = np.array(RoundingError(0, 0, 0) if check is None else check.result(), np.float32)
    firsts = [hosts.gather(bits)[0] for bits in sizes.view(np.int32).tolist()]
    return RoundingError(*np.array(firsts, np.int32).view(np.float32).tolist())


def fit_to_devices(
    given: RunConfig, build: Build, request: Request, fractions: Sequence[float], log: Log
) -> tuple[RunConfig, Trainer]:
    """Accumulation and rematerialisation come before a narrower window, as they do not change what is learnt."""
    for config, trainer in _candidates(given, build, request, fractions):
        if not (request.choose_fraction or request.choose_memory_options or request.choose_sharding):
            return config, trainer
        ways = [{}, *memory_options(trainer, request.choose_memory_options)]
        if (options := next((w for w in ways if all(hosts.gather(fits_with_margin(trainer, w)))), None)) is not None:
            reason = f"the largest up to {fractions[0]:g} that fits the devices"
            break
    else:
        options = min(ways, key=lambda way: activation_bytes(trainer, way))
        reason = "the smallest that is tried, as none leaves the devices room to spare"
    if request.choose_fraction:
        log(f"`active_fraction` is {config.sparsity.active_fraction:g}, {reason}")
    before, now = flatten(given.execution), flatten(config.execution)
    if taken := {name: value for name, value in now.items() if value != before[name]} | options:
        log(f"The run takes {format_settings(taken)} to fit the devices")
    if options:
        trainer = build(config := updated(config, options))
    return config, trainer


def _candidates(
    config: RunConfig, build: Build, request: Request, fractions: Sequence[float]
) -> Iterator[tuple[RunConfig, Trainer]]:
    """From the most state to the least. Weights are divided, and then rest in one byte, before the window narrows."""
    for fraction in fractions if request.choose_fraction else [config.sparsity.active_fraction]:
        config = updated(config, {"active_fraction": fraction})
        yield config, (trainer := build(config))
        if request.choose_sharding and trainer.may_shard:
            config = updated(config, _DIVIDED)
            yield config, (trainer := build(config))
        free = request.choose_fraction or request.choose_memory_options
        if free and config.execution.resting_precision == "auto" and trainer.may_quantize:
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
        custom_optimizer=request.objects.get("optimizer"),
        policy=request.objects.get("policy"),
        quick_start=True,
    )
