"""A run's folder: what is in it, who may write to it, and the record of its settings."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

import jsparse
from jsparse.atomic import atomic_write
from jsparse.config.run import RunConfig
from jsparse.config.settings import flatten, kinds, typed, updated
from jsparse.data.dataset import Dataset, load_dataset
from jsparse.data.sources import paths
from jsparse.data.tokenizers.loading import SAVED_FILE, Tokenizer, load_tokenizer
from jsparse.data.tokens.prepare import Progress
from jsparse.io.hub_files import CONFIG
from jsparse.store import kept_tokens, migrations
from jsparse.store.absolute_paths import anchored, differences
from jsparse.versions import UnknownVersion, check_version

VERSION = 3
RECORD, METRICS, CHECKPOINTS = paths.RUN_RECORD, paths.RUN_METRICS, paths.RUN_CHECKPOINTS
TENSORBOARD, WANDB, LOSS_PLOT, CHUNK_PLOT = "tensorboard", "wandb", "loss.png", "chunks.png"

_LONGEST_CONTEXT = 2**31 - 1
LOCK = ".jsparse_run.lock"
_OURS = (METRICS, CHECKPOINTS, TENSORBOARD, LOSS_PLOT, CHUNK_PLOT, SAVED_FILE)


class RunRecord(NamedTuple):
    config: RunConfig
    data_fingerprint: str
    tokenizer_fingerprint: str
    objects: tuple[str, ...] = ()
    """The arguments that were Python objects, which no record can hold: `model`, `optimizer` or `policy`."""
    model_fingerprint: str = ""
    """Of the names and shapes in a `model` that was an object."""


def is_run(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def read_record(folder: Path) -> RunRecord:
    path = folder / RECORD
    if not is_run(folder):
        raise ValueError(f"{folder} is not a run, as it has no {RECORD}; give the `out` of jsparse train")
    try:
        content = json.loads(path.read_bytes())
        version = check_version(path, content["version"], [1, 2, VERSION])
        settings = migrations.migrated_settings(content["settings"], version)
        config = updated(RunConfig(), typed(settings, kinds(RunConfig), path))
        own = tuple(map(str, content.get("objects", ()))), content.get("model_fingerprint", "")
        return RunRecord(config, content["data_fingerprint"], content["tokenizer_fingerprint"], *own)
    except UnknownVersion:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged or from a newer jsparse ({error}); copy it again, or upgrade") from None


def write_record(folder: Path, record: RunRecord, tokenizer: Tokenizer | None) -> None:
    content = {
        "version": VERSION,
        "jsparse": jsparse.__version__,
        "settings": flatten(anchored(record.config)),
        "data_fingerprint": record.data_fingerprint,
        "tokenizer_fingerprint": record.tokenizer_fingerprint,
        "objects": record.objects,
        "model_fingerprint": record.model_fingerprint,
    }
    with atomic_write(folder / RECORD) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")
    if tokenizer is not None:
        tokenizer.save(folder)


def read_tokenizer(folder: Path) -> Tokenizer:
    if not (folder / SAVED_FILE).is_file():
        raise ValueError(f"{folder} has no {SAVED_FILE}; copy the whole run")
    return load_tokenizer(folder)


def run_dataset(
    config: RunConfig,
    out: Path,
    saved: RunRecord | None,
    progress: Progress | None = None,
    *,
    grow: bool = False,
    writes: bool = True,
) -> Dataset:
    """The data of a run. One that has begun uses its own tokenizer and template, unless others are named.

    With `grow`, rows grow to hold the longest record. With `writes`, `out` keeps tokens that could not be made again.
    """
    source, model = config.dataset, config.model
    if saved is not None and source.tokenizer == saved.config.dataset.tokenizer and (out / SAVED_FILE).is_file():
        same_template = anchored(config).dataset.chat_template == saved.config.dataset.chat_template
        template = None if same_template else source.chat_template
        source = dataclasses.replace(source, tokenizer=str(out.resolve()), chat_template=template)
    context = model.positions if config.init.init_from else model.max_positions or _LONGEST_CONTEXT
    is_free = saved is None or (writes and source.allow_changed_data)  # Else the tokens must be those of the run.
    load = functools.partial(
        load_dataset,
        block_size=model.block_size,
        progress=progress,
        context=context if grow else None,
        judges_ids=is_free,
    )
    reading = functools.partial(kept_tokens.reading, out=out, writes=writes, replace=is_free)
    with reading(source.data) as data, reading(source.val_data) as val_data:
        source = dataclasses.replace(source, data=data, val_data=val_data)
        if saved is None or is_free:
            return load(source)
        unchanged = _names_of_data(config) == _names_of_data(saved.config)
        return kept_tokens.own_data(load, source, out, saved.data_fingerprint, names_unchanged=unchanged, writes=writes)


def _names_of_data(config: RunConfig) -> list[tuple[str, ...]]:
    return [getattr(anchored(config).dataset, side) for side in kept_tokens.SIDES]


@contextlib.contextmanager
def claimed(folder: Path, *, resume: bool) -> Iterator[None]:
    """Hold the folder for one run. The lock is the operating system's, so it ends with the process."""
    lock = filelock.FileLock(folder / LOCK, blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise ValueError(f"`out` {folder} is in use by a live run; stop that, or give another folder") from None
    except OSError as error:
        raise ValueError(f"`out` {folder}: {error.strerror}; give a folder that can be written") from None
    try:
        if not is_run(folder):
            if taken := [name for name in _OURS if (folder / name).exists()]:
                raise ValueError(f"`out` {folder} is not a run, and its {taken[0]} would be lost; give another folder")
            if (folder / CONFIG).exists() and any(folder.glob("*.safetensors")):
                raise ValueError(f"`out` {folder} holds a model, which the run would hide; give another folder")
        elif not resume and _has_results(folder):
            raise ValueError(f"`out` {folder} holds a run; add `resume` to continue it, or give another folder")
        yield
    finally:
        lock.release()


def check_settings(folder: Path, config: RunConfig, objects: Collection[str], saved: RunRecord) -> None:
    for name in sorted(set(objects) ^ set(saved.objects)):
        was, mend = ("was", "give it again, from Python") if name in saved.objects else ("was not", "leave it out")
        raise ValueError(f"cannot resume {folder}, as its `{name}` {was} an object of your own; {mend}")
    if changed := differences(anchored(config).fixed, saved.config.fixed):
        raise ValueError(f"cannot resume {folder} with {changed}; leave that out, or {_new_run(folder)}")


def check_data(folder: Path, record: RunRecord, saved: RunRecord) -> list[str]:
    """Refuse other data than the run's, or if that is allowed give a note."""
    now, before = (flatten(anchored(r.config).dataset) for r in (record, saved))
    if record.tokenizer_fingerprint != saved.tokenizer_fingerprint:
        raise ValueError(
            f"cannot resume {folder} with `tokenizer` {now['tokenizer']}, as it was trained with another; leave it out"
        )
    if record.data_fingerprint == saved.data_fingerprint:
        return []
    if now.pop("allow_changed_data"):
        return ["the tokens are not those that the run was trained on so far, and it goes on with the new ones"]
    cause = differences(now, before)
    raise ValueError(
        f"cannot resume {folder} with {cause or 'the `data` files as they are now'}, as the tokens are not those it "
        f"was trained on; give the same data, go on with `allow_changed_data`, or {_new_run(folder)}"
    )


def _new_run(folder: Path) -> str:
    return "start a new run " + (f"with `init_from` {folder}" if _has_checkpoint(folder) else "in another folder")


def _has_checkpoint(folder: Path) -> bool:
    return any((folder / CHECKPOINTS).glob("*"))


def _has_results(folder: Path) -> bool:
    """A run that failed before its first logged step has nothing to lose."""
    metrics = folder / METRICS
    return (metrics.exists() and metrics.stat().st_size > 0) or _has_checkpoint(folder)
