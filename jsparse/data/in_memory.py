"""Data as a Python program gives it.

A run's settings hold paths, so records are copied to a JSON Lines file that is named by their hash. The copy and its
tokens lie in a folder of this process's own, which no other user can enter. They are removed once they have been read,
or else when the process ends. What a killed process left, the next one removes.
"""

import atexit
import contextlib
import datetime
import functools
import hashlib
import itertools
import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np

from jsparse.atomic import workspace
from jsparse.data.downloads import cache_folder, private_folder

Data = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | Iterable[Mapping[str, Any]]
"""A path, a glob, several of them, or records."""

_CACHE_FOLDER = "records"
_COPY_NAME = re.compile(r"(?P<digest>[0-9a-f]{32})\.(?P<setting>\w*data)\.(jsonl|tokens)")
_EXAMPLES = "such as {'text': ...}, {'messages': ...} or {'input_ids': ...}"
# Prose has a line end or many blanks, or else a blank or a great length with no folder, wildcard or ending.
_PROSE = re.compile(r".*[\n\0]|(?:[^ ]* ){9}|(?!.*(?:[/\\*]|\.\w+$))(?:.* |.{256})")


def tokens_name(copy: str | Path) -> str:
    """Return the name of the folder for the tokens of a copy."""
    return Path(copy).with_suffix(".tokens").name


def own_folder() -> Path:
    """Return the folder for this process's copies."""
    folder = _own_folder(cache_folder().absolute())
    if not folder.is_dir():  # The cache may be deleted at any time.
        _own_folder.cache_clear()
    return _own_folder(cache_folder().absolute())


@contextlib.contextmanager
def removed_afterwards(paths: Iterable[str]) -> Iterator[None]:
    """When the block ends, remove this process's copies among `paths` with their tokens, which stay mapped."""
    try:
        yield
    finally:
        for copy in filter(is_copy, map(Path, paths)):
            with contextlib.suppress(OSError):
                (own_folder() / copy.name).unlink(missing_ok=True)
                shutil.rmtree(own_folder() / tokens_name(copy))


def is_copy(path: Path) -> bool:
    """Tell whether `path` holds records that were given in memory, or their tokens."""
    return _COPY_NAME.fullmatch(path.name) is not None


def label(path: str | os.PathLike[str], prefix: str = "") -> str:
    """Return what a message calls `path`: itself after `prefix`, or the argument whose records it holds."""
    copy = _COPY_NAME.fullmatch(Path(path).name)
    return f"`{copy['setting']}`" if copy else f"{prefix}{path}"


def identity(path: Path) -> str:
    """Return a key that is equal for two names of one file, and for the same records under two arguments."""
    copy = _COPY_NAME.fullmatch(path.name)
    return copy["digest"] if copy else os.path.realpath(path)


@functools.cache
def _own_folder(cache: Path) -> Path:
    stack = contextlib.ExitStack()
    folder = stack.enter_context(workspace(private_folder(_CACHE_FOLDER) / "copies"))
    atexit.register(stack.close)
    return folder


def as_paths(data: Data | None, setting: str) -> tuple[str, ...]:
    """Return the paths in `data`, or that of a copy of its records. `None` and `()` mean that none is given.

    `setting` is the argument's name, for messages. An iterable is read once, and the same records give the same path.
    """
    if data is None or (isinstance(data, tuple) and not data):
        return ()
    items = _items(data, setting)
    head = list(itertools.islice(items, 1))
    if not head:
        raise ValueError(f"`{setting}` is empty, or an iterator that is used up; give at least one path or record")
    numbered = enumerate(itertools.chain(head, items), 1)
    if not isinstance(head[0], str | os.PathLike):
        return (str(_copy((_line(record, number, setting) for number, record in numbered), setting)),)
    names = [_path(item, number, setting) for number, item in numbered]
    return tuple(sorted(names) if isinstance(data, Set) else names)  # A set's order changes from process to process.


def entries_as_paths(data: Any, setting: str) -> tuple[str, ...]:
    """Return the same for data that is mixed, where each entry of a list may be a path or records of its own."""
    if isinstance(data, list | tuple) and data and not any(isinstance(entry, Mapping) for entry in data):
        return tuple(path for entry in data for path in as_paths(entry, setting))
    return as_paths(data, setting)


def _items(data: Any, setting: str) -> Iterator[Any]:
    if isinstance(data, str | os.PathLike):
        return iter([data])
    if isinstance(data, Mapping):
        raise ValueError(
            f"`{setting}` is one {type(data).__name__}, with the keys {str(list(data))[:60]}; give a list of records: "
            f"[{setting}] if it is one, {setting}['train'] if it holds splits, or a dict a row if it holds columns"
        )
    if hasattr(data, "itertuples"):  # A pandas DataFrame iterates over the names of its columns.
        return (dict(zip(data.columns, row, strict=True)) for row in data.itertuples(index=False, name=None))
    if isinstance(data, bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise ValueError(f"`{setting}` is of type {type(data).__name__}; give paths, or a list of dicts {_EXAMPLES}")
    return iter(data)


def _path(item: Any, number: int, setting: str) -> str:
    if not isinstance(item, str | os.PathLike):
        raise ValueError(f"`{setting}` begins with a path, and item {number} is none; give only paths or only dicts")
    if isinstance(item, str) and _PROSE.match(item) and not os.path.lexists(os.path.expanduser(item)):  # noqa: PTH111
        raise ValueError(
            f"`{setting}` takes a string as a path, and {item[:40]!r} names no file; "
            "check the path, or give texts as records: [{'text': text} for text in texts]"
        )
    return os.fsdecode(item)


def _line(record: Any, number: int, setting: str) -> bytes:
    place = f"`{setting}`, record {number}"
    if not isinstance(record, Mapping):
        raise ValueError(f"{place} is of type {type(record).__name__}; give only dicts, {_EXAMPLES}, or only paths")
    fields = []
    for name, value in record.items():
        missing = isinstance(value, float | np.floating) and math.isnan(value)  # As data frames mark an empty cell.
        try:
            fields.append(f"{json.dumps(str(name))}: {json.dumps(None if missing else value, default=_plain)}")
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(
                f"{place}: the field {name!r} cannot be read ({error}); make it text or numbers, or drop it"
            ) from None
    return f"{{{', '.join(fields)}}}\n".encode()


def _plain(value: Any) -> Any:
    """Return what JSON writes for a value that is not of its own types."""
    if hasattr(value, "tolist"):  # The scalars and arrays of NumPy, JAX and PyTorch.
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def _copy(lines: Iterable[bytes], setting: str) -> Path:
    with _cache_errors(setting):
        folder, digest = own_folder(), hashlib.sha256()
        descriptor, partial = tempfile.mkstemp(dir=folder)
    try:
        with os.fdopen(descriptor, "wb", buffering=0) as file:
            for line in lines:  # An error of the caller's iterable is theirs, so only the writing is guarded.
                digest.update(line)
                with _cache_errors(setting):
                    while line:
                        line = line[file.write(line) :]
        return Path(partial).replace(folder / f"{digest.hexdigest()[:32]}.{setting}.jsonl")
    finally:
        Path(partial).unlink(missing_ok=True)


@contextlib.contextmanager
def _cache_errors(setting: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(
            f"cannot copy `{setting}` to {cache_folder() / _CACHE_FOLDER} ({error.strerror}); "
            "make room there, or set JSPARSE_CACHE_DIR to a folder that you can write to"
        ) from None
