"""Tokens that a run keeps in its own folder, because its data could not be read again."""

import dataclasses
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import filelock

from jsparse.atomic import atomic_folder
from jsparse.config.data import DataConfig
from jsparse.config.settings import updated
from jsparse.data import in_memory
from jsparse.data.dataset import Dataset
from jsparse.data.sources import paths
from jsparse.data.sources.files import token_sources
from jsparse.data.tokens import token_files
from jsparse.store import migrations

SIDES = ("data", "val_data")


def keep(tokens: Path, out: Path, name: str, *, replace: bool = True) -> None:
    """Copy a prepared folder into the run `out`, where no other user can read it. Every process may call this."""
    folder = out / paths.RUN_TOKENS
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".lock"):
        old, new = (place / token_files.MANIFEST for place in (folder / name, tokens))
        if not old.is_file() or (replace and old.read_bytes() != new.read_bytes()):
            with atomic_folder(folder / name) as partial:
                shutil.copytree(tokens, partial, dirs_exist_ok=True)


@contextmanager
def reading(names: Sequence[str], out: Path, *, writes: bool = True, replace: bool = True) -> Iterator[tuple[str, ...]]:
    """Gives `names` with the run's tokens in the place of records that were given in memory and are gone.

    When the block ends, the copies that it has read are removed, and with `writes` the run keeps their tokens.
    """
    copied = {name: in_memory.tokens_name(name) for name in names if in_memory.is_copy(Path(name))}
    kept = {name: out / paths.RUN_TOKENS / tokens for name, tokens in copied.items() if not os.path.lexists(name)}
    with in_memory.removed_afterwards(names):
        yield tuple(str(kept[name]) if name in kept and kept[name].is_dir() else name for name in names)
        for tokens in copied.values() if writes else ():
            if token_files.is_prepared(made := in_memory.own_folder() / tokens):
                keep(made, out, tokens, replace=replace)


def own_data(
    load: Callable[[DataConfig], Dataset],
    source: DataConfig,
    out: Path,
    fingerprint: str,
    *,
    names_unchanged: bool,
    writes: bool,
) -> Dataset:
    """The data with the run's `fingerprint` if it can be had, and otherwise the data as `source` reads now."""

    def matching(prepared: dict[str, Path]) -> Dataset | None:
        with suppress(ValueError):
            if (data := load(_with_texts_from(source, prepared))).fingerprint == fingerprint:
                note = "the run goes on with its own tokens, though a new run would read its files otherwise"
                return dataclasses.replace(data, notes=[*data.notes, note])
        return None

    def recovered() -> Dataset | None:
        with closing(migrations.earlier_tokens(out, source)) as readings:
            for prepared in readings:
                if data := matching(prepared):
                    for side in prepared if writes else ():
                        keep(prepared[side], out, side)
                    return data
        return None

    kept = {side: folder for side in SIDES if token_files.is_prepared(folder := out / paths.RUN_TOKENS / side)}
    if kept and names_unchanged and (data := matching(kept)):
        return data
    try:
        data = load(source)
    except ValueError:
        if data := recovered():
            return data
        raise
    return data if data.fingerprint == fingerprint else recovered() or data


def _with_texts_from(source: DataConfig, prepared: dict[str, Path]) -> DataConfig:
    """`source` with a prepared folder in the place of all that is not tokens already, for each of `SIDES` given."""
    changes = {}
    for side, folder in prepared.items():
        named = [path for path in paths.expand(getattr(source, side)) if not in_memory.is_copy(path)]
        changes[side] = (*(str(found) for path in named for found in token_sources(path)), str(folder))
    return updated(source, changes)
