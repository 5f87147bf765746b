"""The settings that a run chooses itself, from its devices and its length."""

from collections.abc import Iterator

from jsparse.config.recipes import TUNE_FRACTIONS
from jsparse.config.run import RunConfig
from jsparse.config.settings import updated
from jsparse.parallel import hosts
from jsparse.runs.jobs import Job
from jsparse.runs.retention import tuning_interval
from jsparse.runs.saver import checkpoint_bytes
from jsparse.runs.settings import Request
from jsparse.runs.weights import Log
from jsparse.training.memory import activation_bytes, activation_savers, fits_with_margin, spelt_savers
from jsparse.training.trainer import Trainer

_ONE_BYTE = {"resting_precision": "fp8"}


def planned(job: Job, request: Request, log: Log) -> tuple[RunConfig, Trainer]:
    """The settings with the run's own choices, so that they are stored, and their trainer."""
    if job.record.config.reporting.patience and job.validation is None:
        raise ValueError("`patience` watches the validation loss, and this run has none; give `val_data`")
    config, trainer = _fitted(job, request, log)
    if config.sparsity.method == "window":
        config = updated(config, {"reselect_interval": trainer.method.interval})
    if request.choose_intervals and job.validation is not None:
        tokens = trainer.batch_size * job.task.tokens_in_row
        every = tuning_interval(trainer.steps, job.steps_per_epoch, job.val_batches, tokens, checkpoint_bytes(trainer))
        config = updated(config, dict.fromkeys(request.choose_intervals, every))
    return config, trainer


def _fitted(job: Job, request: Request, log: Log) -> tuple[RunConfig, Trainer]:
    """Accumulation and rematerialisation come first, as they do not change what is learnt."""
    for config, trainer in _candidates(job, request):
        if not (request.choose_fraction or request.choose_savers):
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
    narrowed = config.execution.resting_precision != job.record.config.execution.resting_precision
    if taken := (_ONE_BYTE if narrowed else {}) | savers:
        log(f"The run takes {spelt_savers(taken)} to fit the devices")
    if savers:
        trainer = _trainer(job, request, config := updated(config, savers))
    return config, trainer


def _candidates(job: Job, request: Request) -> Iterator[tuple[RunConfig, Trainer]]:
    """From the most state to the least. Weights rest in one byte before the window narrows."""
    config = job.record.config
    for fraction in TUNE_FRACTIONS if request.choose_fraction else [config.sparsity.active_fraction]:
        config = updated(config, {"active_fraction": fraction})
        yield config, (trainer := _trainer(job, request, config))
        free = request.choose_fraction or request.choose_savers
        if free and config.execution.resting_precision == "auto" and trainer.may_narrow:
            config = updated(config, _ONE_BYTE)
            yield config, _trainer(job, request, config)


def _trainer(job: Job, request: Request, config: RunConfig) -> Trainer:
    return Trainer(
        job.task,
        config.sparsity,
        config.optimizer,
        config.execution,
        batch_size=config.length.batch_size,
        steps=config.length.count_steps(job.steps_per_epoch),
        rule=request.objects.get("optimizer"),
        policy=request.objects.get("policy"),
    )
