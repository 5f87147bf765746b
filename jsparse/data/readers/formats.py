"""The formats of files that hold records. A new format takes a reader and a line in `READERS`."""

from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any

from jsparse.data.readers import arrow_files, csv_files, json_files
from jsparse.data.records.columns import Columns
from jsparse.data.report import Report

Reader = Callable[[Path, str | None, Columns, Report], Iterator[tuple[str, Any]]]
"""A reader takes a path and the user's `encoding`, and yields each record's place for messages and its JSON value.

In the place of a record that is malformed, while those after it may be sound, it yields a `ValueError`.
"""

READERS: dict[str, Reader] = {
    ".parquet": arrow_files.read_parquet,
    ".arrow": arrow_files.read_arrow,
    ".feather": arrow_files.read_arrow,
    ".jsonl": json_files.read,
    ".ndjson": json_files.read,
    ".csv": csv_files.read,
    ".tsv": csv_files.read,
    ".json": json_files.read,
}
"""Any other file is plain text. Where a folder has one file in several formats, the first of these is read."""

ARCHIVES = (".zst", ".zstd", ".xz", ".bz2", ".zip", ".lz4", ".7z", ".tar", ".tgz")
"""These cannot be read. Records in such a file are refused, and not passed over."""


def suffix(path: PurePath) -> str:
    """Return the ending that tells a file's format, in lower case and without .gz."""
    return PurePath(path.name.lower().removesuffix(".gz")).suffix


def inner_suffix(path: PurePath) -> str:
    """Return `suffix`, also where it stands before one of `ARCHIVES`."""
    return suffix(path.with_suffix("") if path.suffix.lower() in ARCHIVES else path)
