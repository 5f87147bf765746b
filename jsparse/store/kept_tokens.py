"""The data of a run, and the tokens that it keeps in its own folder because its data could not be read again."""

import dataclasses
import functools
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import filelock

from jsparse.atomic import atomic_folder
from jsparse.config.data import DataConfig
from jsparse.config.run import RunConfig
from jsparse.config.settings import updated
from jsparse.data import in_memory
from jsparse.data.dataset import Dataset, load_dataset
from jsparse.data.sources import paths
from jsparse.data.sources.files import token_sources
from jsparse.data.tokenizers.loading import SAVED_FILE
from jsparse.data.tokens import token_files
from jsparse.data.tokens.prepare import Progress
from jsparse.store.earlier_tokens import earlier_tokens
from jsparse.store.folder import RunRecord, with_absolute_paths

_SIDES = ("data", "val_data")
_LONGEST_CONTEXT = 2**31 - 1


def run_dataset(
    config: RunConfig,
    out: Path,
    saved: RunRecord | None,
    progress: Progress | None = None,
    *,
    grow: bool = False,
    writes: bool = True,
) -> Dataset:
    """Load the data of a run. One that has begun uses its own tokenizer and template, unless others are named.

    With `grow`, rows grow to hold the longest record. With `writes`, `out` keeps tokens that could not be made again.
    """
    source, model, absolute = config.dataset, config.model, with_absolute_paths(config).dataset
    if saved is not None and source.tokenizer == saved.config.dataset.tokenizer and (out / SAVED_FILE).is_file():
        template = None if absolute.chat_template == saved.config.dataset.chat_template else source.chat_template
        source = dataclasses.replace(source, tokenizer=str(out.resolve()), chat_template=template)
    context = model.positions if config.init.init_from else model.max_positions or _LONGEST_CONTEXT
    takes_any_tokens = saved is None or (writes and source.allow_changed_data)
    load = functools.partial(
        load_dataset,
        block_size=model.block_size,
        progress=progress,
        context=context if grow else None,
        checks_ids=takes_any_tokens,
    )
    with (
        reading(source.data, out, writes=writes, replace=takes_any_tokens) as data,
        reading(source.val_data, out, writes=writes, replace=takes_any_tokens) as val_data,
    ):
        source = dataclasses.replace(source, data=data, val_data=val_data)
        if saved is None or takes_any_tokens:
            return load(source)
        before = with_absolute_paths(saved.config).dataset
        same_names = (absolute.data, absolute.val_data) == (before.data, before.val_data)
        return _own_data(load, source, out, saved, same_names=same_names, writes=writes)


@contextmanager
def reading(names: Sequence[str], out: Path, *, writes: bool = True, replace: bool = True) -> Iterator[tuple[str, ...]]:
    """Yield `names` with the run's tokens in the place of records that were given in memory and are gone.

    When the block ends, the copies that it has read are removed, and with `writes` the run keeps their tokens.
    """
    copied = {name: in_memory.tokens_name(name) for name in names if in_memory.is_copy(Path(name))}
    kept = {name: out / paths.RUN_TOKENS / tokens for name, tokens in copied.items() if not os.path.lexists(name)}
    with in_memory.removed_afterwards(names):
        yield tuple(str(kept[name]) if name in kept and kept[name].is_dir() else name for name in names)
        for tokens in copied.values():
            made = in_memory.own_folder() / tokens
            if writes and token_files.is_prepared(made):
                _keep(made, out, tokens, replace=replace)


def _keep(tokens: Path, out: Path, name: str, *, replace: bool = True) -> None:
    """Copy a prepared folder into the run `out`, where no other user can read it. Every process may call this."""
    folder = out / paths.RUN_TOKENS
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".lock"):
        old, new = folder / name / token_files.MANIFEST, tokens / token_files.MANIFEST
        if not old.is_file() or (replace and old.read_bytes() != new.read_bytes()):
            with atomic_folder(folder / name) as partial:
                shutil.copytree(tokens, partial, dirs_exist_ok=True)


def _own_data(
    load: Callable[[DataConfig], Dataset],
    source: DataConfig,
    out: Path,
    saved: RunRecord,
    *,
    same_names: bool,
    writes: bool,
) -> Dataset:
    """Return the data that has the run's fingerprint if it can be had, and otherwise the data as `source` reads now."""

    def matching(prepared: dict[str, Path]) -> Dataset | None:
        with suppress(ValueError):
            data = load(_with_tokens_from(source, prepared))
            if data.fingerprint == saved.data_fingerprint:
                note = "the run goes on with its own tokens, though a new run would read its files otherwise"
                return dataclasses.replace(data, notes=[*data.notes, note])
        return None

    def recovered() -> Dataset | None:
        with closing(earlier_tokens(source, saved.earlier_readings)) as candidates:
            for prepared in candidates:
                if data := matching(prepared):
                    for side in prepared if writes else ():
                        _keep(prepared[side], out, side)
                    return data
        return None

    folders = {side: out / paths.RUN_TOKENS / side for side in _SIDES}
    kept = {side: folder for side, folder in folders.items() if token_files.is_prepared(folder)}
    data = matching(kept) if kept and same_names else None
    if data is not None:
        return data
    try:
        data = load(source)
    except ValueError:
        if data := recovered():
            return data
        raise
    return data if data.fingerprint == saved.data_fingerprint else recovered() or data


def _with_tokens_from(source: DataConfig, prepared: dict[str, Path]) -> DataConfig:
    """Return `source` with each side's prepared folder in the place of all its files that are not tokens already."""
    changes = {}
    for side, folder in prepared.items():
        named = [path for path in paths.expand(getattr(source, side)) if not in_memory.is_copy(path)]
        changes[side] = (*(str(found) for path in named for found in token_sources(path)), str(folder))
    return updated(source, changes)
