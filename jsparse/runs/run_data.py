"""A run's data and its batches, with the settings that follow from them."""

from jsparse.config.recipes import SMALL_SET, default_epochs
from jsparse.config.run import RunConfig
from jsparse.config.settings import updated
from jsparse.data.batches import Examples, ShuffledEpochs, TextRows
from jsparse.data.dataset import Dataset
from jsparse.data.packing import Packed
from jsparse.printable import Log
from jsparse.runs.packaged_text import RehearsedEpochs
from jsparse.runs.progress import waiting
from jsparse.runs.settings import Request
from jsparse.store.folder import RunRecord
from jsparse.store.kept_tokens import run_dataset


def read_data(request: Request, saved: RunRecord | None, log: Log, *, quiet: bool) -> tuple[RunConfig, Dataset]:
    """The rows grow to hold the longest record, and a small set keeps all its records for training."""
    config, out = request.config, request.out
    with waiting("Reading", quiet=quiet) as show:
        data = run_dataset(config, out, saved, lambda count: show(f"{count:,} tokens"), grow=request.choose_block_size)
    if data.block_size > (usual := config.model.block_size):
        config = updated(
            config, {"block_size": data.block_size, "short_block_size": config.dataset.short_block_size or usual}
        )
        log(f"`block_size` is {data.block_size:,}, to hold the longest record")
    if request.choose_length and _is_small_set(config, data):
        config = updated(config, {"val_fraction": 0.0})
        data = run_dataset(config, out, saved)
        log(f"All {len(_records(data.train)):,} records train, as they are few; `val_data` would give a held-out loss")
    if data.held_out:
        log(f"Held out for validation: {data.held_out}")
    return config, data


def epochs_of(
    config: RunConfig, data: Dataset, rehearsed: Examples | None, log: Log
) -> ShuffledEpochs | RehearsedEpochs:
    """The batches of the run, with the `rehearsed` chats among them."""
    batch_size, init = config.length.batch_size, config.init
    if rehearsed is None:
        return ShuffledEpochs(data.train, batch_size, init.seed)
    source = RehearsedEpochs(data.train, rehearsed, init.rehearsal, batch_size, init.seed)
    log(
        f"An epoch adds {source.added:,} rows of ordinary chats to the data's {len(data.train):,}, so that the model "
        "keeps its other answers; give `rehearsal` 0 if all of them are meant to change"
    )
    return source


def with_default_length(config: RunConfig, steps_per_epoch: int, log: Log) -> RunConfig:
    if (epochs := default_epochs(steps_per_epoch)) == 1:
        return config
    log(f"`epochs` is {epochs}, as one pass over so little data is too few steps to learn it")
    return updated(config, {"epochs": float(epochs)})


def _is_small_set(config: RunConfig, data: Dataset) -> bool:
    """Whether the default split would take some of a few records. Plain text has no records, and keeps its split."""
    if config.dataset.val_fraction is not None or isinstance(data.train, TextRows):
        return False
    if data.validation is not None and not data.held_out:  # The validation data is the user's own.
        return False
    return sum(len(_records(rows)) for rows in (data.train, data.validation) if rows is not None) <= SMALL_SET


def _records(rows: Examples) -> Examples:
    return rows.examples if isinstance(rows, Packed) else rows
