"""Tokens that a run keeps in its own folder, because its data could not be read again."""

import dataclasses
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path

import filelock

from jsparse.atomic import atomic_folder
from jsparse.config.data import DataConfig
from jsparse.config.settings import updated
from jsparse.data import copies, paths, token_files
from jsparse.data.dataset import Dataset
from jsparse.data.sources import token_sources
from jsparse.runs import migrations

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


def keep_copies(names: Iterable[str], out: Path, *, replace: bool) -> None:
    """Keep the tokens that this process has made of those among `names` that were given in memory."""
    for name in names:
        if copies.is_copy(Path(name)) and token_files.is_prepared(
            made := copies.own_folder() / copies.tokens_name(name)
        ):
            keep(made, out, made.name, replace=replace)


def with_kept_copies(names: Iterable[str], out: Path) -> tuple[str, ...]:
    """`names`, with the run's tokens in the place of records that were given in memory and are gone."""

    def place(name: str) -> str:
        if not copies.is_copy(Path(name)) or os.path.lexists(name):
            return name
        kept = out / paths.RUN_TOKENS / copies.tokens_name(name)
        return str(kept) if token_files.is_prepared(kept) else name

    return tuple(map(place, names))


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
        named = [path for path in paths.expand(getattr(source, side)) if not copies.is_copy(path)]
        changes[side] = (*(str(found) for path in named for found in token_sources(path)), str(folder))
    return updated(source, changes)
