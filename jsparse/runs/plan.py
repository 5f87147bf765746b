"""The plan of a run: its job, its trainer, and a value for every setting that was left `auto`.

The choices follow each other. The data decides the rows and the epochs, the devices the window and the memory options,
and the model the precision. The learning rate needs the compiled step, so the plan only prepares its search.
"""

import functools

from jsparse.config.recipes import SMALL_SET, default_epochs, window_fractions
from jsparse.config.run import RunConfig
from jsparse.config.settings import updated
from jsparse.data.batches import Examples, TextRows
from jsparse.data.dataset import Dataset
from jsparse.data.packing import Packed
from jsparse.printable import Log
from jsparse.runs.device_fit import fit_to_devices, make_trainer
from jsparse.runs.head_start import check_while_starting
from jsparse.runs.jobs import Job, OwnModel, custom_job, language_job
from jsparse.runs.learning_rate import learning_rate_search
from jsparse.runs.precision_check import needs_check, safer_settings
from jsparse.runs.progress import waiting
from jsparse.runs.settings import Request
from jsparse.store.folder import RunRecord
from jsparse.store.kept_tokens import run_dataset
from jsparse.store.retention import checkpoints_to_keep, tuning_interval
from jsparse.store.saver import checkpoint_bytes
from jsparse.training.state import TrainState
from jsparse.training.trainer import Trainer


def plan(
    request: Request, saved: RunRecord | None, own: OwnModel | None, log: Log, *, quiet: bool = True
) -> tuple[Job, Trainer]:
    """Plan the run of `request`, which resumes `saved` if that is given. The job's record holds all choices."""
    job = _plan_data(request, saved, log, quiet=quiet) if own is None else custom_job(request, saved, own)
    if job.record.config.reporting.patience and job.validation is None:
        raise ValueError("`patience` watches the validation loss, and this run has none; give `val_data`")
    config, trainer, state = _plan_step(request, job, log, quiet=quiet)
    tokens, size = trainer.batch_size * job.task.tokens_in_row, checkpoint_bytes(trainer, job.in_base)
    if "keep_checkpoints" in request.auto and "save_interval" not in request.given:
        config = updated(config, {"keep_checkpoints": checkpoints_to_keep(trainer.steps * tokens, size)})
    if job.validation is not None:
        every = tuning_interval(trainer.steps, job.steps_per_epoch, job.val_batches, tokens, size)
        config = updated(config, dict.fromkeys(request.auto & {"eval_interval", "save_interval"}, every))
    return job.with_config(config)._replace(loaded=[] if state is None else [state]), trainer


def _plan_data(request: Request, saved: RunRecord | None, log: Log, *, quiet: bool) -> Job:
    """Read the data, and choose `block_size`, `epochs` and whether any records are held out."""
    config, out, auto = request.config, request.out, request.auto
    with waiting("Reading", quiet=quiet) as show:
        data = run_dataset(config, out, saved, lambda count: show(f"{count:,} tokens"), grow="block_size" in auto)
    if data.block_size > config.model.block_size:
        usual = config.dataset.short_block_size or config.model.block_size
        config = updated(config, {"block_size": data.block_size, "short_block_size": usual})
        log(f"`block_size` is {data.block_size:,}, to hold the longest record")
    if "epochs" in auto and _is_small_set(config, data):
        config = updated(config, {"val_fraction": 0.0})
        data = run_dataset(config, out, saved)
        log(f"All {_count_records(data.train):,} records train, as they are few; `val_data` would give a held-out loss")
    if data.held_out:
        log(f"Held out for validation: {data.held_out}")

    job = language_job(request._replace(config=config), saved, data, log)
    epochs = default_epochs(job.steps_per_epoch) if "epochs" in auto else 1
    if epochs > 1:
        log(f"`epochs` is {epochs}, as one pass over so little data is too few steps to learn it")
        job = job.with_config(updated(job.record.config, {"epochs": float(epochs)}))
    if "learning_rate" in auto:
        job = job._replace(rate_search=learning_rate_search(job.record.config, data, job.steps_per_epoch))
    return job


def _plan_step(request: Request, job: Job, log: Log, *, quiet: bool) -> tuple[RunConfig, Trainer, TrainState | None]:
    """Choose the window, the memory options and the precision. The first state may have been loaded meanwhile."""
    asked, state = job.record.config, None
    width = asked.model.n_embd if job.tokenizer else None
    fractions = window_fractions(width, asked.length.count_steps(job.steps_per_epoch))
    build = functools.partial(make_trainer, job.task, job.steps_per_epoch, request.objects, None)
    config, trainer = fit_to_devices(asked, request.auto, build, fractions, log)
    safer = {}
    if job.source_weights is not None and needs_check(trainer, asked.execution):
        with waiting("Loading, tracing, and checking the precision", quiet=quiet):
            error, state = check_while_starting(job, trainer)
        safer = safer_settings(error, asked.execution, log)
    elif asked.execution.precision == "auto" and trainer.layers.format.precision == "int8":
        safer = {"precision": "bf16"}  # A resumed run, or one from random weights, gets no check.
    if safer:
        state = None
        config, trainer = fit_to_devices(updated(asked, safer), request.auto, build, fractions, log)
    if config.execution.precision == "auto" and not trainer.layers.format.fp8_matmul:
        # Else a resume on another card could take other 8 bits unchecked.
        config = updated(config, {"precision": trainer.layers.format.precision})
    return updated(config, trainer.method.chosen_settings()), trainer, state


def _is_small_set(config: RunConfig, data: Dataset) -> bool:
    """Say whether the default split would take some of a few records. Plain text has none, and keeps its split."""
    if config.dataset.val_fraction is not None or isinstance(data.train, TextRows):
        return False
    if data.validation is not None and not data.held_out:  # The validation data is the user's own.
        return False
    return sum(_count_records(rows) for rows in (data.train, data.validation) if rows is not None) <= SMALL_SET


def _count_records(rows: Examples) -> int:
    return len(rows.examples if isinstance(rows, Packed) else rows)
